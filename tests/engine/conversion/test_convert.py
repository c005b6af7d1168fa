import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO

from tests.data import samples, trees
from tests.data.samples import HEIGHT, WIDTH, write
from tests.data.trees import cats, unique_photo
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.data.writers.yolo import YoloWriter
from yolo_cuda.engine.conversion.convert import FORMATS, convert
from yolo_cuda.utils.errors import InputError


def span(limit):
    return st.tuples(st.floats(-3, limit - 4), st.floats(4, limit))


TEXT = st.text(st.characters(exclude_categories=("Cc", "Cs")), min_size=1, max_size=5).map(str.strip).filter(bool)
NAMES = st.lists(TEXT | st.sampled_from(["no", "007", "<&>", "a: b", "#"]), min_size=3, max_size=3, unique=True)
STEMS = st.sampled_from(["a", "A", "a.b", "b é 猫", "#1", " x", "classes", "train", "a-2"])
ROWS = st.lists(st.tuples(span(WIDTH), span(HEIGHT), st.integers(0, 2)), max_size=3, unique_by=lambda row: row[2])
PHOTOS = st.dictionaries(STEMS, ROWS, min_size=1, max_size=3).filter(lambda photos: any(photos.values()))
SPLITS = st.fixed_dictionaries({"all": PHOTOS}) | st.dictionaries(st.sampled_from(["train", "val", "test"]), PHOTOS)


def contents(dataset):
    """Each split's photos by their bytes, with their boxes."""
    splits = [dataset.read(name) for name in dataset.splits]
    return {(each.name, photo): each.boxes_of(i) for each in splits for i, photo in enumerate(each.photo_ids.tolist())}


def ids(dataset):
    return [set(dataset.read_for_training(name).photo_ids.tolist()) for name in ("train", "val")]


@pytest.mark.parametrize("to", FORMATS)
@settings(max_examples=int(os.environ.get("YOLO_CUDA_FUZZ", "25")), derandomize=True, deadline=None, database=None)
@given(names=NAMES, splits=SPLITS.filter(bool))
def test_each_format_reads_back_as_it_was_written(tmp_path_factory, to, names, splits):
    root = tmp_path_factory.mktemp("convert")
    for split, photos in splits.items():
        rows = {stem: [(x, y, x + w, y + h, c) for (x, w), (y, h), c in each] for stem, each in photos.items()}
        content = samples.coco_content({f"./{stem}": each for stem, each in rows.items()})
        for category, name in zip(content["categories"], names[::-1], strict=True):
            category["name"] = name
        write(root / "in" / split / "_annotations.coco.json", json.dumps(content))
        for stem in photos:
            unique_photo(root / "in" / split / f"{stem}.jpg")
    convert(root / "in", to, root / "out")
    before, after = Dataset(root / "in"), Dataset(root / "out")
    expected, found = contents(before), contents(after)
    assert (found.keys(), after.names, after.messages(errors=False), after.problems) == (expected.keys(), names, [], [])
    for key, boxes in expected.items():
        assert found[key]["label"].tolist() == boxes["label"].tolist()
        np.testing.assert_allclose(found[key]["xyxy"], boxes["xyxy"], rtol=0, atol=1e-7)


@pytest.mark.parametrize("to", FORMATS)
def test_training_on_the_result_divides_the_photos_as_before(to, tmp_path):
    for split in ("train", "val"):
        trees.yolo(tmp_path / "old" / split, cats(2))
    trees.labelme(tmp_path / "new", cats(10))
    for number, paths in enumerate(([tmp_path / "old", tmp_path / "new"], tmp_path / "new")):
        convert(paths, to, out := tmp_path / str(number))
        assert ids(Dataset(out)) == ids(Dataset(paths))


def test_crowds_and_difficult_objects_survive_where_the_format_can_mark_them(tmp_path, capsys):
    content = samples.coco_content({"a": [(1, 1, 9, 9, label) for label in range(3)]})
    content["annotations"][0]["iscrowd"], content["annotations"][1]["attributes"] = 1, {"difficult": True}
    path = write(unique_photo(tmp_path / "in/a.jpg").with_name("labels.json"), json.dumps(content))
    convert(path, "voc", tmp_path / "voc")
    convert(tmp_path / "voc", "coco", tmp_path / "coco")
    assert Dataset(tmp_path / "coco").read("all").boxes[["crowd", "difficult"]].tolist() == [(1, 0), (0, 1), (0, 0)]
    assert len(COCO(tmp_path / "coco/annotations/instances_default.json").anns) == 3
    convert(path, "yolo", tmp_path / "yolo")
    assert Dataset(tmp_path / "yolo").read("all").boxes["label"].tolist() == [1, 2]
    assert "YOLO cannot mark boxes as crowd, so they are left out (1)" in capsys.readouterr().err


def test_nothing_is_replaced_and_nothing_is_left_half_written(tmp_path):
    trees.yolo(tmp_path / "in", cats(2))
    with pytest.raises(InputError, match="not an empty folder"):
        convert(tmp_path / "in", "voc", tmp_path / "in")
    write(tmp_path / "in/classes.txt", "c\aat")
    with pytest.raises(InputError, match="control character"):
        convert(tmp_path / "in", "voc", tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_the_yolo_writer_adds_to_its_own_dataset_only(tmp_path):
    for _ in range(2):
        writer = YoloWriter(tmp_path, ["cat", "no"], ["train"])
        writer.add("train", "a.png", np.zeros((8, 16, 3), np.uint8), (8, 16), [[4, 2, 12, 6]], [1])
    assert samples.read_all(tmp_path)[1] == {"train": {"a": [(4, 2, 12, 6, 1)], "a-2": [(4, 2, 12, 6, 1)]}}
    assert (tmp_path / "labels/train/classes.txt").read_text() == "cat\nno\n"
    with pytest.raises(InputError, match="a dataset of other classes"):
        YoloWriter(tmp_path, ["dog"], ["train"])


def test_a_photo_that_cannot_be_copied_leaves_no_label_file(tmp_path):
    with pytest.raises(FileNotFoundError):
        YoloWriter(tmp_path, ["cat"], ["train"]).add("train", "a.jpg", tmp_path / "gone.jpg", (8, 16), [], [])
    assert list(tmp_path.rglob("a.*")) == []
