import json

import numpy as np
import pytest
import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import yolo_cuda as yc
from tests.data import samples
from tests.data.samples import photo, voc_text, write
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.engine.evaluation.coco import coco_results, image_ids
from yolo_cuda.engine.evaluation.metrics import score

KEYS = {"AP": 0, "AP50": 1, "AP75": 2, "AP_small": 3, "AP_medium": 4, "AP_large": 5, "AR100": 8}


def assert_equal_to_pycocotools(figures, labels, results):
    truth = COCO(str(labels))
    oracle = COCOeval(truth, truth.loadRes(results), "bbox")
    oracle.evaluate()
    oracle.accumulate()
    oracle.summarize()
    assert [-1 if figures[key] is None else figures[key] for key in KEYS] == pytest.approx(
        oracle.stats[list(KEYS.values())], abs=1e-9
    )
    per_class = oracle.eval["precision"][..., 0, -1].mean(axis=(0, 1))
    assert [each["AP"] for each in figures["per_class"]] == pytest.approx(per_class[per_class >= 0], abs=1e-9)


def test_scores_equal_pycocotools_with_crowds_ties_and_gaps(tmp_path):
    rng = np.random.default_rng(0)
    ids, annotations, rows = rng.permutation(1000)[:12].tolist(), [], []
    for index, image in enumerate(ids):
        photo(tmp_path / f"{image}.png", (300, 300))
        for _ in range(rng.integers(12)):
            box, label = np.r_[rng.uniform(-3, 150, 2), rng.uniform(8, 150, 2)], rng.integers(3)
            entry = {"image_id": image, "category_id": [2, 5, 90][label], "bbox": box.tolist()}
            extras = {"area": 0.6 * box[2] * box[3], "iscrowd": int(rng.random() < 0.15), "id": len(annotations) + 1}
            annotations.append(entry | extras)
            for _ in range(rng.choice([0, 1, 3, 110], p=[0.2, 0.5, 0.27, 0.03])):
                x, y, w, h = box * rng.uniform(0.9, 1.1, 4)
                rows.append([index, x, y, x + w, y + h, rng.integers(1, 9) / 10, rng.choice([label, label, 3])])
    content = {
        "images": [{"id": image, "file_name": f"{image}.png"} for image in ids],
        "categories": [{"id": category, "name": f"c{category}"} for category in (90, 2, 91, 5)],
        "annotations": annotations,
    }
    dataset = Dataset(labels := write(tmp_path / "labels.json", json.dumps(content)))
    split, detections = dataset.read("all"), np.array(rows, float)
    figures = score(split, dataset.names, detections).to_dict()
    assert 0.05 < figures["AP"] < 0.9
    assert_equal_to_pycocotools(figures, labels, coco_results(detections, image_ids(split), dataset.category_ids))


def test_real_weights_on_coco_labels_with_other_classes(real_data, tmp_path):
    things = [(18, [128, 220, 186, 320]), (2, [120, 125, 448, 310]), (3, [468, 78, 222, 92])]
    content = {
        "images": [{"id": 7, "file_name": str(real_data.resolve() / "darknet/images/dog.jpg")}],
        "categories": [{"id": 18, "name": "dog"}, {"id": 2, "name": "bicycle"}, {"id": 3, "name": "car"}],
        "annotations": [
            {"id": category, "image_id": 7, "category_id": category, "bbox": box, "area": box[2] * box[3], "iscrowd": 0}
            for category, box in things
        ],
    }
    labels, weights = write(tmp_path / "labels.json", json.dumps(content)), real_data / "darknet/yolov3-tiny.weights"
    figures = yc.evaluate(weights, labels, json_file=tmp_path / "ap.json", results_file=tmp_path / "results.json")
    assert figures == json.loads((tmp_path / "ap.json").read_text())
    assert figures["AP50"] == pytest.approx(1)
    assert_equal_to_pycocotools(figures, labels, str(tmp_path / "results.json"))
    with pytest.raises(yc.InputError, match="one of the inputs"):
        yc.evaluate(weights, tmp_path, results_file=labels)


@pytest.mark.parametrize(("found", "expected"), [([], 0), ([1], 1), ([0, 1], 1), ([0], 0), ([2, 1], 0.5)])
def test_difficult_objects_count_neither_way(found, expected, tmp_path):
    boxes = [(0, 0, 20, 20), (30, 0, 50, 20), (2, 2, 8, 8)]  # difficult, ordinary, and a false alarm inside the first
    photo(tmp_path / "a.jpg")
    text = voc_text([(*box, 0) for box in boxes[:2]]).replace("</name>", "</name><difficult>1</difficult>", 1)
    write(tmp_path / "a.xml", text)
    detections = np.array([[0, *boxes[box], 0.9 - rank / 10, 0] for rank, box in enumerate(found)]).reshape(-1, 7)
    assert score(Dataset(tmp_path).read("all"), ["cat"], detections).to_dict()["AP"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("model_names", "expected"),
    [
        (["zebra", "fox", "cat", "dog"], [2, -1, 0, 1]),
        (["Zebra", "DOG", "cat"], [2, 1, 0]),
        (["0", "1", "2", "3"], [0, 1, 2, -1]),
        (["cat", "hound", "zebra"], None),
        (["zebra", "hound", "cat"], None),
        (["car", "bus", "van"], None),
        (["0", "1"], None),
    ],
)
def test_classes_are_matched_by_name(model_names, expected, tmp_path):
    data, results = samples.plain(tmp_path / "data"), tmp_path / "results.json"
    if not expected:
        with pytest.raises(yc.InputError, match="the model has no class"):
            yc.evaluate(OneBoxOfEachClass(model_names), data, "train")
        return
    yc.evaluate(OneBoxOfEachClass(model_names), data, "train", results_file=results, quiet=True)
    found = json.loads(results.read_text())
    by_score = [row["category_id"] for row in found if row["image_id"] == found[0]["image_id"]]
    assert by_score == [label for label in expected if label >= 0]


def test_one_output_never_replaces_another(tmp_path):
    data, files = samples.plain(tmp_path / "data"), (tmp_path / "a.json", tmp_path / "data/../a.json")
    with pytest.raises(yc.InputError, match="two outputs"):
        yc.evaluate(OneBoxOfEachClass(["zebra", "dog", "cat"]), data, json_file=files[0], results_file=files[1])


class OneBoxOfEachClass(torch.nn.Module):
    """Sees all its classes in the first cell, by falling score."""

    input_size = 32

    def __init__(self, names):
        super().__init__()
        self.names, self.spec = names, yc.HeadSpec([[(16, 16)]], [32], len(names))

    def forward(self, images):
        logits = torch.tensor([0.0, 0, 0, 0, 5, *range(len(self.names), 0, -1)])
        return [logits.view(1, -1, 1, 1).repeat(len(images), 1, 1, 1)]
