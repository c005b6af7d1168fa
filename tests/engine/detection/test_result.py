import numpy as np
import pytest
import torch

from yolo_cuda.engine.detection.result import Result
from yolo_cuda.media.photos import is_drawing


@pytest.fixture
def result(photo):
    boxes, scores = torch.arange(12.0).reshape(3, 4), torch.tensor([0.9, 0.6, 0.3])
    return Result(boxes, scores, torch.tensor([1, 0, 1]), ["a", "b"], (64, 96), 0, 7, pixels=photo, time=0.25)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (torch.tensor([True, False, True]), [0, 2]),
        (np.array([False, True, False]), [1]),
        ([False, False, False], []),
        (torch.tensor([2]), [2]),
        (torch.tensor(1), [1]),
        ([2, 0], [2, 0]),
        ([], []),
        (slice(None, None, -1), [2, 1, 0]),
        (-1, [2]),
    ],
    ids=str,
)
def test_indexing_selects_detections_of_the_same_image(result, index, rows):
    selected = result[index]
    assert selected.to_records() == [result.to_records()[row] for row in rows]
    assert (selected.boxes.shape, selected.image is result.image, len(result)) == ((len(rows), 4), True, 3)


@pytest.mark.parametrize("index", [3, [True], None])
def test_an_index_that_does_not_fit_is_refused(result, index):
    with pytest.raises(IndexError):
        result[index]


def test_a_frames_records_carry_its_time(result):
    where = {"image": "camera 0", "frame": 7, "time": 0.25}
    assert result.to_records()[0] == where | {"name": "b", "label": 1, "score": 0.9, "xyxy": [0, 1, 2, 3]}


def test_a_saved_result_is_marked_as_a_drawing(result, tmp_path):
    result.save(tmp_path / "a.jpg")
    assert is_drawing(tmp_path / "a.jpg")
