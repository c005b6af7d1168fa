"""Several datasets in one folder, or under several paths."""

import json
import os
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import samples, trees
from tests.data.samples import NAMES, voc_text, write, yolo_text
from tests.data.trees import CAT, all_rows, cats, sides, unique_photo
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.media.drawing import class_colour
from yolo_cuda.media.photos import write_photo
from yolo_cuda.utils.errors import InputError

ROWS = st.lists(st.sampled_from([(8, 4, 24, 20, 0), (0, 0, 16, 8, 1), (32, 8, 64, 32, 2)]), min_size=1, unique=True)
SETS = st.dictionaries(
    st.sampled_from(["old", "new/2", "park", "train_station", "test_track", "x/train", "x/val", "x/test", "runs/a"]),
    st.tuples(
        st.sampled_from(trees.WRITERS),
        st.dictionaries(st.sampled_from("abcd"), ROWS, min_size=1),
        st.sets(st.sampled_from(["second format", "no photo", "unlisted", "notes"])),
    ),
    min_size=1,
    max_size=4,
)


def add_strays(labels, strays):
    """Returns the label files that it writes."""
    photo, label = next(iter(labels.items()))
    files = []
    if "second format" in strays and label.suffix != ".json":
        files.append(write(photo.with_suffix(".json"), trees.labelme_text([("rectangle", "cat", [[1, 1], [9, 9]])])))
    if "no photo" in strays:
        files.append(write(label.with_name("gone.txt"), yolo_text(CAT)))
    if "unlisted" in strays and label.stem == photo.stem:
        unique_photo(photo.with_stem("unlisted"))
        files.append(shutil.copyfile(label, label.with_stem("unlisted")))
    if "notes" in strays:
        write(photo.with_name("notes.txt"), "taken at noon")
        write(photo.with_name("camera.xml"), "<camera/>")
        write(photo.with_name("notes.json"), '{"categories": []}')
    return files


@settings(max_examples=int(os.environ.get("YOLO_CUDA_FUZZ", "60")), derandomize=True, deadline=None, database=None)
@given(SETS)
def test_every_label_file_in_a_mixed_tree_is_used_or_named(tmp_path_factory, sets):
    root = tmp_path_factory.mktemp("tree")
    truth = dict.fromkeys(trees.yolo(root / "first", cats(1)), CAT)
    files = []
    for folder, (writer, photos, strays) in sets.items():
        labels = writer(root / folder, photos)
        files += [*labels.values(), *add_strays(labels, strays)]
        truth |= {photo: photos[photo.stem] for photo in labels if not folder.startswith("runs")}
    dataset = Dataset(root)
    splits = [dataset.read(name) for name in dataset.splits]
    rows, warnings = all_rows(dataset), dataset.messages(errors=False)
    assert (dataset.messages(errors=True), sum(map(len, splits))) == ([], len(rows))
    assert {photo: rows.get(photo) for photo in truth} == {
        photo: [(*row[:4], NAMES[row[4]]) for row in each] for photo, each in truth.items()
    }
    for file in set(files) - {record.source for record in dataset.catalog.records(dataset.catalog.parts)}:
        in_results = (f"{root}/runs: " in text and file.is_relative_to(root / "runs") for text in warnings)
        assert any(in_results) or any(str(file.parent) in text and file.name in text for text in warnings), file
    train, val = sides(dataset)
    test = set(dataset.read("test").photos) if "test" in dataset.splits else set()
    assert (train | val | test, train & val) == (rows.keys(), set())


@pytest.mark.parametrize("second", trees.WRITERS)
def test_several_paths_are_read_as_one(second, tmp_path):
    photos = [*trees.voc(tmp_path / "old", cats(5)), *second(tmp_path / "new", cats(5))]
    dataset = Dataset([tmp_path / "old", tmp_path / "new", tmp_path / "old", tmp_path])
    train, val = sides(dataset)
    assert (train | val, len(train), len(val), dataset.problems) == (set(photos), 8, 2, [])


def test_a_further_path_brings_back_what_a_list_leaves_out(tmp_path):
    listed = trees.yaml(tmp_path, cats(1))
    extra = unique_photo(tmp_path / "images/extra/a.jpg")
    write(tmp_path / "labels/extra/a.txt", yolo_text(CAT))
    write(tmp_path / "classes.txt", "\n".join(NAMES))
    assert all_rows(Dataset(tmp_path)).keys() == listed.keys()
    dataset = Dataset([tmp_path, extra.parent, tmp_path / "images"])
    assert (all_rows(dataset).keys(), dataset.messages(errors=False)) == ({*listed, extra}, [])


def test_paths_that_are_named_as_splits_are_splits(tmp_path):
    samples.roboflow(tmp_path)
    dataset = Dataset([tmp_path / "train/images", tmp_path / "valid"])
    assert ([len(side) for side in sides(dataset)], dataset.holds_out) == ([3, 1], False)


@pytest.mark.parametrize(
    ("folders", "splits"),
    [
        (["park", "train_station", "test_track"], ["all"]),
        (["pets_train", "pets_val"], ["train", "val"]),
        (["train_augmented", "val_clean"], ["train", "val"]),
        (["train", "val_night", "more"], ["train", "val", "all"]),
        (["obj_Train_data", "more"], ["train", "all"]),
    ],
)
def test_a_folder_is_a_split_only_if_its_neighbours_agree(folders, splits, tmp_path):
    for folder in folders:
        trees.yolo_beside(tmp_path / folder, cats(1))
    assert Dataset(tmp_path).splits == splits


def test_a_stray_file_changes_only_its_own_photo(tmp_path):
    first, second, third = trees.yolo_beside(tmp_path, cats(3))
    write(first.with_suffix(".xml"), voc_text([(1, 1, 9, 9, 1)]))
    write(tmp_path / "blurred.txt", second.name)
    write(tmp_path / "instances_old.json", json.dumps(samples.coco_content({"gone": CAT})))
    write(tmp_path / "config.yaml", "train: [")
    write(tmp_path / "logs/val_notes.json", "")
    write(tmp_path / "old/Annotations/gone.xml", voc_text(CAT))
    write(unique_photo(tmp_path / "docs/figure.jpg").with_suffix(".txt"), "A cat on a mat")
    write(tmp_path / "cfg/coco.data", "classes = 80\ntrain = /gone/train.txt")
    dataset, cat = Dataset(tmp_path), [(8, 4, 24, 20, "cat")]
    assert all_rows(dataset) == {first: [(1, 1, 9, 9, "dog")], second: cat, third: cat}
    assert dataset.messages(errors=True) == []
    assert f"other labels such as {first.with_suffix('.xml')} are used in place of those in p0.txt" in str(
        dataset.problems
    )


def test_paths_are_splits_if_their_names_agree(tmp_path):
    photos = [set(trees.yolo(tmp_path / name, cats(2))) for name in ("pets_train", "pets_val")]
    assert sides(Dataset([tmp_path / "pets_train", tmp_path / "pets_val"])) == photos


def test_background_beside_a_folder_with_its_own_names_is_used_and_comes_last(tmp_path):
    background, labelled = unique_photo(tmp_path / "empty/a.jpg"), trees.yolo_beside(tmp_path / "pets", cats(2))
    assert Dataset(tmp_path).read("all").photos == [*labelled, background]


@pytest.mark.parametrize("writer", [trees.yolo, trees.yolo_beside])
def test_each_split_may_number_its_classes_in_its_own_way(writer, tmp_path):
    (train,), (val,) = (writer(tmp_path / split, cats(1)) for split in ("train", "val"))
    write(tmp_path / "val/classes.txt", "dog\ncat")
    dataset = Dataset(tmp_path)
    assert all_rows(dataset) == {train: [(8, 4, 24, 20, "cat")], val: [(8, 4, 24, 20, "dog")]}
    assert sides(dataset) == [{train}, {val}]


def test_a_roboflow_export_inside_another_dataset_keeps_to_its_own_folders(tmp_path):
    old = [photo for split in ("train", "valid") for photo in trees.yolo(tmp_path / split, cats(1))]
    (new,) = trees.yolo(tmp_path / "new/train", cats(1))
    write(tmp_path / "new/data.yaml", "train: ../train/images\nval: ../valid/images\nnames: [fox]\nroboflow: {v: 1}")
    names = {photo: rows[0][4] for photo, rows in all_rows(Dataset(tmp_path)).items()}
    assert names == dict.fromkeys(old, "cat") | {new: "fox"}


@pytest.mark.parametrize("given", ["data.yaml", "train/images"])
def test_a_label_without_a_photo_is_named_outside_the_given_path(given, tmp_path):
    orphan = write(samples.roboflow(tmp_path) / "train/labels/gone.txt", yolo_text(CAT))
    assert Dataset(tmp_path / given).messages(errors=False) == [f"{orphan}: there is no photo for it"]


def test_the_files_that_name_classes_and_splits_count_as_read(tmp_path):
    trees.yolo(tmp_path / "a", cats(1))
    samples.darknet(tmp_path / "b")
    samples.coco(tmp_path / "c")
    files = ("a/classes.txt", "b/obj.data", "b/obj.names", "b/train.txt", "c/annotations/instances_train2017.json")
    assert {tmp_path / file for file in files} <= Dataset(tmp_path).files_read()


def test_voc_photos_may_lie_in_a_further_folder_without_labels(tmp_path):
    first, second = trees.voc(tmp_path, cats(2))
    moved = unique_photo(tmp_path / "more" / second.name)
    second.unlink()
    assert all_rows(Dataset(tmp_path)).keys() == {first, moved}


def test_a_converted_copy_in_the_same_folder_counts_once(tmp_path):
    originals = trees.voc(tmp_path, cats(3))
    for copy, original in zip(trees.yaml(tmp_path, cats(3)), originals, strict=True):
        unique_photo(copy, like=original)
    assert {photo.parent.name for photo in all_rows(Dataset(tmp_path))} == {"images"}


def test_a_missing_photo_is_not_taken_from_a_neighbouring_dataset(tmp_path):
    next(iter(trees.voc(tmp_path / "old", cats(2)))).unlink()
    trees.yolo(tmp_path / "new", {"p0": [(0, 0, 16, 8, 1)]})
    dataset = Dataset(tmp_path)
    assert all_rows(dataset)[tmp_path / "new/images/p0.jpg"] == [(0, 0, 16, 8, "dog")]
    assert "p0.xml: there is no photo for it" in dataset.messages(errors=True)[0]


def test_coco_splits_are_parsed_only_when_they_are_wanted(tmp_path, monkeypatch):
    write(samples.coco(tmp_path) / "README.txt", "pets")
    parsed = []
    monkeypatch.setattr(json, "loads", lambda *args, loads=json.loads, **kw: parsed.append(1) or loads(*args, **kw))
    assert (len(Dataset(tmp_path).read("val")), len(parsed)) == (1, 1)


def two_sets(root, first, second):
    """Each has one photo with a box of every class."""
    for folder, names in (("a", first), ("b", second)):
        trees.yolo(root / folder, {"p": [(label, 0, 9, 9, label) for label in range(len(names or "xy"))]})
        write(root / folder / "classes.txt", "\n".join(names)) if names else (root / folder / "classes.txt").unlink()
    return root


def test_classes_merge_by_name(tmp_path):
    dataset = Dataset(two_sets(tmp_path, ["dog", "traffic light", "A", "a"], ["Traffic_Light", "bird", "a", "dog"]))
    assert dataset.names == ["dog", "traffic light", "A", "a", "bird"]
    assert dataset.read("all").boxes["label"].tolist() == [0, 1, 2, 3, 1, 4, 3, 0]
    assert dataset.messages(errors=False) == [f"{tmp_path}/b: its class 'Traffic_Light' is taken to be 'traffic light'"]


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (["cat", "dog"], None, "b: its YOLO labels have class numbers but no names"),
        (["Cat", "CAT"], ["cat"], "its class 'cat' may be 'CAT'"),
        (["cat"], ["Cat", "CAT"], "its class 'Cat' may be 'cat'"),
        (["crane", "crane"], ["crane"], "a: 2 of its classes are called 'crane'"),
    ],
)
def test_an_ambiguous_merge_stops(first, second, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        Dataset(two_sets(tmp_path, first, second))


def test_pictures_that_we_drew_are_no_data(tmp_path):
    photos = trees.yolo(tmp_path, cats(2))
    pixels = np.random.default_rng(0).integers(0, 256, (64, 128, 3), np.uint8)
    for folder in ("found", "images"):
        write_photo(tmp_path / folder / "marked.jpg", pixels, is_drawing=True)
    # As version 0.1 drew, without a mark: a caption of the class's colour with black text.
    pixels[18:32, 32:90] = class_colour(2)
    pixels[21:28, 34:88:4] = 0
    write_photo(tmp_path / "earlier/unmarked.jpg", pixels)
    for file in ("found/marked.txt", "labels/marked.txt", "earlier/unmarked.txt"):
        write(tmp_path / file, "2 0.5 0.75 0.5 0.5\n")
    dataset = Dataset(tmp_path)
    assert all_rows(dataset).keys() == photos.keys()
    assert sum("1 picture that yolo-cuda drew" in text for text in dataset.messages(errors=False)) == 3
