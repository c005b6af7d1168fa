"""Validation never includes training photos."""

import hashlib
import json
import shutil

import pytest

from tests.data import trees
from tests.data.samples import write
from tests.data.trees import CAT, cats, sides, unique_photo
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.data.seen import SeenPhotos
from yolo_cuda.data.selection import choose_photos
from yolo_cuda.engine.conversion.convert import convert
from yolo_cuda.utils.errors import InputError


def first_fifth(photos):
    """The rule of version 0.1, on which its checkpoints were trained."""
    return set(sorted(photos, key=lambda photo: hashlib.sha256(photo.name.encode()).digest())[: round(len(photos) / 5)])


def roboflow_copies(count, version=0):
    salts = ((index, f"{version}{index}-{copy}".encode()) for index in range(count) for copy in range(3))
    return {f"{index:03}_jpg.rf.{hashlib.md5(salt).hexdigest()}": CAT for index, salt in salts}


def origins(photos):
    return {photo.name[:3] for photo in photos}


def trained_on(data, earlier=None):
    dataset = Dataset(data)
    seen = SeenPhotos.of_run(*(dataset.read_for_training(name, earlier) for name in ("train", "val")), earlier)
    return json.loads(json.dumps(seen.to_metadata()))


def scored(data, metadata, split=None):
    chosen = choose_photos(Dataset(data), split, metadata)
    return set(chosen.split.photos), chosen.trained_on


def test_twins_stay_together_and_the_others_where_they_were(tmp_path):
    photos = list(trees.yolo(tmp_path, cats(40) | cats(10, "copy") | roboflow_copies(10)))
    pairs = list(zip(photos[:10], photos[40:50], strict=True))
    for original, copy in pairs:
        unique_photo(copy, like=original)
    train, val = sides(Dataset(tmp_path))
    assert all((original in val) == (copy in val) for original, copy in pairs)
    assert not origins(train.intersection(photos[50:])) & origins(val)
    assert val.intersection(photos[10:40]) == first_fifth(photos).intersection(photos[10:40])
    assert len(val.difference(photos[10:40])) in (9, 10)


def test_a_copy_of_a_validation_photo_is_not_trained_on(tmp_path):
    first, *others = trees.yolo(tmp_path / "train", cats(3))
    (val,) = trees.yolo(tmp_path / "val", cats(1, "v"))
    unique_photo(first, like=val)
    dataset = Dataset(tmp_path)
    assert sides(dataset) == [set(others), {val}]
    assert dataset.messages(errors=False)[0].endswith("so they are not trained on: p0.jpg")


def test_added_photos_hold_out_their_own_fifth_and_bring_no_copy_across(tmp_path):
    old = {split: list(trees.yolo(tmp_path / "old" / split, cats(2, split))) for split in ("train", "val", "test")}
    new = list(trees.voc(tmp_path / "new", cats(20)))
    held = sorted(first_fifth(new))
    for copy, originals in zip(held, old.values(), strict=False):
        unique_photo(copy, like=originals[0])
    train, val = sides(Dataset([tmp_path / "old", tmp_path / "new"]))
    assert (train, val) == ({*old["train"], *new} - {*held[1:]}, {*old["val"], held[3]})


def test_a_dataset_of_one_photo_many_times_trains_with_a_warning(tmp_path):
    first, *others = trees.yolo(tmp_path, cats(5))
    for photo in others:
        unique_photo(photo, like=first)
    dataset = Dataset(tmp_path)
    train, val = (dataset.read_for_training(name) for name in ("train", "val"))
    dataset.note_overlap(train, val)
    assert (len(train), len(val)) == (4, 1)
    assert "in both train and held-out, so AP there is too high" in dataset.messages(errors=False)[0]


def test_a_record_knows_its_photos_in_a_part_under_other_names(tmp_path):
    for folder in "ab":
        trees.yolo(tmp_path / "both" / folder, cats(13, folder))
    metadata, (train, val) = trained_on(tmp_path / "both"), sides(Dataset(tmp_path / "both"))
    assert scored(tmp_path / "both", metadata) == (val, 0)
    part = shutil.copytree(tmp_path / "both/a", tmp_path / "part")
    for file in list(part.glob("*/a*")):
        file.rename(file.with_name(f"new-{file.name}"))
    assert scored(part, metadata) == ({part / f"images/new-{each.name}" for each in val if each.name[0] == "a"}, 0)
    assert scored(part, metadata, "all")[1] == sum(photo.name[0] == "a" for photo in train)
    assert len(json.dumps(metadata)) < 7 * 26 + 60


def test_a_record_knows_another_roboflow_version(tmp_path):
    for version in (1, 2):
        trees.yolo(tmp_path / str(version), roboflow_copies(10, version))
    assert origins(scored(tmp_path / "2", trained_on(tmp_path / "1"))[0]) == origins(sides(Dataset(tmp_path / "1"))[1])


def test_what_is_scored_depends_on_what_is_known(tmp_path):
    photos = set(trees.yolo(tmp_path / "loose", cats(10)))
    only_val = set(trees.yolo(tmp_path / "other/val", cats(10)))
    assert scored(tmp_path / "loose", {}) == (first_fifth(photos), None)
    assert scored(tmp_path / "loose", {"official": "digest"}) == (photos, None)
    assert scored(tmp_path / "loose", trained_on(tmp_path / "other")) == (photos, 0)
    assert scored(tmp_path / "other", {}) == (only_val, None)
    assert scored(tmp_path / "other", trained_on(tmp_path / "other")) == (first_fifth(only_val), 0)
    assert choose_photos(Dataset(tmp_path / "loose"), "all", trained_on(tmp_path / "loose")).description == (
        "Scored 10 photos: the whole split all; the model is known to have trained on 8 of them"
    )


def test_fine_tuning_does_not_validate_on_what_the_starting_weights_learnt(tmp_path):
    old = trees.yolo(tmp_path, cats(20))
    learnt, earlier = sides(Dataset(tmp_path))[0], SeenPhotos.from_metadata(trained_on(tmp_path))
    assert first_fifth([*old, *trees.yolo(tmp_path, cats(20, "r"))]) & learnt
    train, val = sides(Dataset(tmp_path), earlier)
    assert (len(val) > 0, val & learnt) == (True, set())
    resumed = SeenPhotos.from_metadata(trained_on(tmp_path, earlier))
    assert sides(Dataset(tmp_path), resumed) == [train, val]


def test_a_damaged_record_is_refused():
    with pytest.raises(InputError, match="record of its photos"):
        SeenPhotos.from_metadata({"photos": {"trained": 7}})


def test_relabelling_drops_the_boxes_of_unknown_classes(tmp_path):
    trees.yolo(tmp_path, {"a": [(1, 1, 9, 9, 0), (1, 1, 9, 9, 2)], "b": [(1, 1, 9, 9, 0)], "c": [(1, 1, 9, 9, 1)]})
    split = Dataset(tmp_path).read("all").relabelled([-1, 0, 1])
    assert (split.boxes["label"].tolist(), split.starts.tolist()) == ([1, 0], [0, 1, 1, 2])


def test_photos_that_only_a_further_split_lists_are_named(tmp_path):
    trees.voc(tmp_path, cats(4))
    for name, stems in {"train": "p0 p1", "val": "p2", "trainval": "p0 p1 p2 p3"}.items():
        write(tmp_path / f"ImageSets/Main/{name}.txt", stems.replace(" ", "\n"))
    dataset = Dataset(tmp_path)
    assert [len(side) for side in sides(dataset)] == [2, 1]
    (message,) = dataset.messages(errors=False)
    assert message.endswith("1 photo that only trainval lists, neither trained nor validated on: p3.jpg")


def test_a_record_that_began_from_unknown_weights_does_not_vouch_for_other_data(tmp_path):
    earlier = set(trees.yolo(tmp_path / "earlier", cats(10)))
    trees.yolo(tmp_path / "later", cats(10))
    splits = [Dataset(tmp_path / "later").read_for_training(name) for name in ("train", "val")]
    first = SeenPhotos.from_metadata(SeenPhotos.of_run(*splits, has_past=True).to_metadata())
    for record in (first, SeenPhotos.of_run(*splits, first)):
        assert scored(tmp_path / "earlier", record.to_metadata()) == (first_fifth(earlier), 0)


def test_converting_does_not_bring_a_copy_of_anothers_test_photo_into_training(tmp_path):
    for split in ("a/train", "a/val", "b/train", "b/val"):
        trees.yolo(tmp_path / split, cats(3))
    trees.yolo(tmp_path / "a/test", cats(1, "copied"))
    shutil.copytree(tmp_path / "a/test", tmp_path / "b/train", dirs_exist_ok=True)
    splits = convert([tmp_path / "a", tmp_path / "b"], "yolo", tmp_path / "out")
    assert [len(split) for split in splits] == [6, 6, 2]
    assert len(sides(Dataset(tmp_path / "out"))[0]) == 6
