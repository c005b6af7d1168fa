"""What the names of folders and files say about their part in a dataset."""

import re
from collections.abc import Iterable

UNSPLIT = "all"

_SPLIT_WORDS = {"train": "train", "training": "train", "trainval": "trainval", "test": "test", "testing": "test"}
_SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "minival"), "val")
# Folders for one kind of file. A dataset's own folder is the one above them.
_ROLES = {"images", "image", "imgs", "img", "jpegimages", "photos", "imagesets", "main"}
_ROLES |= {"labels", "label", "annotations", "annotation", "anns", "ann", "xml", "xmls", "json", "jsons"}
# Words that leave a split's name what it is, as in train_images, instances_val2017 or CVAT's obj_train_data.
_FILLERS = _ROLES | {"set", "split", "data", "dataset", "list", "obj", "instances", "coco", "voc", "yolo", "v"}


def is_role(name: str) -> bool:
    return name.lower() in _ROLES


def split_of(name: str) -> str | None:
    """The split that a name such as `valid`, `train2017` or `pets_val` stands for, if it stands for one."""
    return next((_SPLIT_WORDS[word] for word in reversed(_words(name)) if word in _SPLIT_WORDS), None)


def splits_among(names: Iterable[str]) -> dict[str, str]:
    """The names that stand for splits, among those that lie side by side.

    `train_station` beside `park` is a place. `pets_train` is a split beside `pets_test`, plain `test`, or any val.
    """
    splits = {name: split for name in names if (split := split_of(name))}
    by_subject: dict[tuple[str, ...], set[str]] = {}
    for name, split in splits.items():
        subject = tuple(word for word in _words(name) if word not in _SPLIT_WORDS and word not in _FILLERS)
        by_subject.setdefault(subject, set()).add(split)
    are_paired = {"train", "val"} <= {*splits.values()} or any(len(found) > 1 for found in by_subject.values())
    return splits if are_paired or () in by_subject else {}


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())
