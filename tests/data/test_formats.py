import json
import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from tests.data import samples
from tests.data.samples import LAYOUTS, NAMES, TRUTH, photo, read_all, voc_text, write
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.media.photos import read_photo


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_dataset(layout, tmp_path):
    dataset, rows = read_all(layout(tmp_path / "données"))
    assert (rows, dataset.names, dataset.problems) == (TRUTH, NAMES, [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_as_windows_saves_them(layout, tmp_path):
    path = layout(tmp_path)
    for file in list(tmp_path.rglob("*.*")):
        if file.suffix not in (".jpg", ".png"):
            file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b" \r\n\r\n"))
        if file.suffix in (".jpg", ".xml", ".txt"):
            file.rename(file.with_suffix(file.suffix.upper()))
    dataset, rows = read_all(path)
    assert (rows, dataset.names, dataset.problems) == (TRUTH, NAMES, [])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_archives_from_macos(layout, tmp_path):
    path = layout(tmp_path)
    for file in list(tmp_path.rglob("*.*")):
        write(file.with_name(f"._{file.name}"), "\0\5")
        if file.suffix == ".jpg":
            file.rename(file.with_name(unicodedata.normalize("NFD", file.name)))
    dataset, rows = read_all(path)
    assert sorted(rows["train"].values()) == sorted(TRUTH["train"].values())
    assert dataset.problems == []


@pytest.mark.parametrize("layout", [samples.plain, samples.roboflow, samples.voc, samples.coco, samples.lists])
def test_the_current_folder_is_a_dataset(layout, tmp_path, monkeypatch):
    monkeypatch.chdir(layout(tmp_path))
    photo(tmp_path / "runs/check/train.jpg")
    assert read_all(".")[1] == TRUTH


def test_yolo_lines_as_tools_write_them(tmp_path):
    photo(tmp_path / "images/a.jpg")
    lines = ["1.0\t0.5  0.5 5e-1 0.5", "# note", "0 0.25 0.25 0.75 0.25 0.5 1", "2 0.0 0.5 0.125 1.0625"]
    write(tmp_path / "labels/a.txt", "\n".join(lines))
    dataset, rows = read_all(tmp_path)
    assert rows == {"all": {"a": [(16, 8, 48, 24, 1), (16, 8, 48, 32, 0), (-4, -1, 4, 33, 2)]}}
    assert (dataset.names, dataset.problems) == (["0", "1", "2"], [])
    assert dataset.read("all").training_boxes()[0][2].tolist() == [0, 0, 0.0625, 1, 2]


def test_keypoints_are_no_polygon(tmp_path):
    photo(tmp_path / "images/a.jpg")
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.5 0.5 0.1 0.1 2 0.9 0.9 2")
    path = write(tmp_path / "data.yaml", "train: images\nkpt_shape: [2, 3]\nnames: [person]")
    assert read_all(path)[1] == {"train": {"a": [(16, 8, 48, 24, 0)]}}


def test_yaml_names_stay_text(tmp_path):
    samples.yolo_files(tmp_path)
    path = write(tmp_path / "data.yaml", "train: images/train\nnames: [no, 007, 1.10, null]")
    assert Dataset(path).names == ["no", "007", "1.10", "null"]


def test_a_yaml_with_only_names_describes_its_own_folder(tmp_path):
    samples.yolo_files(tmp_path)
    write(tmp_path / "data.yaml", f"names: {NAMES}")
    dataset, rows = read_all(tmp_path)
    assert (rows, dataset.names) == (TRUTH, NAMES)


def test_photos_outside_the_splits_are_used(tmp_path):
    photo(samples.plain(tmp_path) / "images/stray.jpg")
    write(tmp_path / "labels/stray.txt", "0 .5 .5 .5 .5")
    dataset = Dataset(tmp_path)
    assert [len(dataset.read_for_training(name)) for name in ("train", "val")] == [4, 1]
    assert dataset.problems == []


def test_roboflow_paths_do_not_reach_a_neighbouring_dataset(tmp_path):
    photo(tmp_path / "train/images/other.jpg")
    assert read_all(samples.roboflow(tmp_path / "pets"))[1] == TRUTH


@pytest.mark.parametrize(
    ("layout", "label"), [(samples.plain, "labels/train/a.txt"), (samples.voc_beside, "train/a.xml")]
)
def test_a_photo_without_a_label_file_is_background_and_is_named(layout, label, tmp_path):
    (layout(tmp_path) / label).unlink()
    dataset, rows = read_all(tmp_path)
    assert rows["train"]["a"] == []
    assert not dataset.messages(errors=True)
    assert "a.jpg: no label file" in dataset.messages(errors=False)[0]


def test_a_label_file_without_a_photo_is_named(tmp_path):
    (samples.plain(tmp_path) / "images/train/a.jpg").unlink()
    assert read_all(tmp_path)[0].messages(errors=False) == [f"{tmp_path}/labels/train/a.txt: there is no photo for it"]


@pytest.mark.parametrize(
    ("photos", "xmls"), [("{}/images", "{}/annotations"), ("JPEGImages/{}", "Annotations/{}"), ("{}_img", "{}_ann")]
)
def test_voc_namesakes_in_other_splits_are_not_confused(photos, xmls, tmp_path):
    for split, size in (("train", (64, 32)), ("val", (40, 40))):
        photo(tmp_path / photos.format(split) / "1.jpg", size)
        write(tmp_path / xmls.format(split) / "1.xml", voc_text([(1, 1, 9, 9, 0)], size))
    dataset = Dataset(tmp_path)
    assert [dataset.read(name).sizes.tolist() for name in ("train", "val")] == [[[64, 32]], [[40, 40]]]


def test_voc_parts_are_not_objects_and_difficult_is_kept(tmp_path):
    photo(tmp_path / "a.png")
    part = "<difficult>1</difficult><part><name>hand</name><bndbox><xmin>0</xmin></bndbox></part>"
    write(tmp_path / "a.xml", voc_text([(1.5, 2, 9, 9, 1)], size=(0, 0), extra=part))
    dataset = Dataset(tmp_path)
    split = dataset.read("all")
    assert (dataset.names, samples.rows_of(split)) == (["dog"], {"a": [(1.5, 2, 9, 9, 0)]})
    assert (split.to_find().tolist(), len(split.training_boxes()[0])) == ([False], 1)


def test_coco_crowds_and_category_ids(tmp_path):
    content = samples.coco_content(TRUTH["train"])
    content["annotations"][0]["iscrowd"] = 1
    write(samples.coco(tmp_path) / "annotations/instances_train2017.json", json.dumps(content))
    dataset = Dataset(tmp_path / "annotations/instances_train2017.json")
    split = dataset.read("train")
    assert (dataset.category_ids, split.image_ids) == ([3, 7, 90], [10, 11, 12])
    assert (len(split.boxes), split.training_boxes()[0][:, 4].tolist()) == (3, [2, 1])


def test_coco_splits_with_other_ids_are_matched_by_name(tmp_path):
    content = samples.coco_content(TRUTH["val"])
    for entry in content["categories"]:
        entry["id"] = 100 - entry["id"]
    for entry in content["annotations"]:
        entry["category_id"] = str(100 - entry["category_id"])
    write(samples.coco_beside(tmp_path) / "val/_annotations.coco.json", json.dumps(content))
    assert read_all(tmp_path)[1] == TRUTH


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("labelled", ["upright", "as stored"])
def test_boxes_follow_an_exif_turn(orientation, labelled, tmp_path):
    pixels, exif = np.zeros((32, 64), np.uint8), Image.Exif()
    pixels[4:12, 8:40], exif[0x0112] = 255, orientation
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    ys, xs = np.nonzero(read_photo(tmp_path / "a.png")[..., 0])
    upright = (xs.min(), ys.min(), xs.max() + 1, ys.max() + 1, 0)
    text = voc_text([upright], (32, 64)) if labelled == "upright" else voc_text([(8, 4, 40, 12, 0)], (64, 32))
    write(tmp_path / "a.xml", text)
    assert read_all(tmp_path)[1] == {"all": {"a": [upright]}}


def test_the_held_out_photos_are_the_same_wherever_the_dataset_lies(tmp_path):
    for index in range(30):
        photo(tmp_path / f"one/images/{index}.png")
        write(tmp_path / f"one/labels/{index}.txt", "0 0.5 0.5 0.5 0.5" * (index < 3))
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    (train, val), (_, moved) = (
        [Dataset(tmp_path / folder).read_for_training(name) for name in ("train", "val")] for folder in ("one", "two")
    )
    assert (len(train), len(val), len(val.boxes)) == (24, 6, 1)
    assert not {*train.photos} & {*val.photos}
    assert val.fingerprint() == moved.fingerprint()


def test_the_test_split_is_never_used_for_validation(tmp_path):
    samples.yolo_files(tmp_path, val="test")
    dataset = Dataset(tmp_path)
    assert dataset.holds_out
    assert {path.parent.name for path in dataset.read_for_training("val").photos} == {"train"}


def test_validation_photos_are_taken_out_of_trainval(tmp_path):
    sets = samples.voc(tmp_path) / "VOC2012/ImageSets/Main"
    write((sets / "train.txt").rename(sets / "trainval.txt"), "a\nc")
    dataset = Dataset(tmp_path)
    assert [path.stem for path in dataset.read_for_training("train").photos] == ["a"]
    assert "1 photos of trainval are also in val" in dataset.messages(errors=False)[0]


def test_bccd(real_data):
    dataset = Dataset(real_data / "bccd")
    splits = [dataset.read(name) for name in ("train", "val", "test")]
    assert [(len(split), len(split.boxes)) for split in splits] == [(205, 2805), (87, 1138), (72, 945)]
    assert (dataset.names, dataset.messages(errors=True)) == (["Platelets", "RBC", "WBC"], [])
    first, second = dataset.messages(errors=False)
    assert "BloodImage_00343.xml, line 50" in first
    assert "BloodImage_00338.xml, line 158" in second
