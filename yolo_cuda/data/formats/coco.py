"""COCO JSON: one file for each split, with lists of images, categories and annotations."""

import math
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from yolo_cuda.data.formats.folders import Folders, suffix_of
from yolo_cuda.data.formats.geometry import around_turned
from yolo_cuda.data.formats.parsing import HEAD_BYTES, head, json_objects, parse_json
from yolo_cuda.data.formats.splits import UNSPLIT, split_of, splits_among
from yolo_cuda.data.formats.tree import Tree
from yolo_cuda.data.records import BOX, Box, Problem, Record, checked_names, quoted, to_number, to_size
from yolo_cuda.data.source import Source
from yolo_cuda.utils.errors import InputError

Id = int | str

FORMAT = "COCO"

_WITHOUT_BOXES = ("captions_", "image_info")
_OTHER_TASKS = ("person_keypoints", "panoptic", "stuff")


def find_coco(tree: Tree) -> None:
    """One source has one file for each split. Any further file makes a source of its own."""
    files = []
    for path in tree.files(".json"):
        if _is_for_another_task(path, tree):
            tree.search.claims.account_for(path)
        elif _looks_like_coco(path, tree):
            tree.search.claims.account_for(path)
            files.append(path)
    splits = tree.splits_of_files(files)
    if len(files) == 1 and splits[files[0]] == UNSPLIT:
        splits[files[0]] = split_of(files[0].stem) or UNSPLIT
    groups: dict[tuple[Path, bool, int], dict[str, Path]] = {}
    repeats = Counter[tuple[Path, str]]()
    # A file without a split may be the one that the splits were cut from, so it comes last.
    for path in sorted(files, key=lambda path: splits[path] == UNSPLIT):
        home, split = tree.home_of(path.parent), splits[path]
        repeats[home, split] += 1
        groups.setdefault((home, split == UNSPLIT, repeats[home, split]), {})[split] = path
    owners: dict[tuple[str, Path], Path] = {}
    for (home, _, _), group in groups.items():
        source = open_coco(home, group, tree.search.folders)
        for split, path in group.items():
            for record in source.listed(split) if repeats[home, split] > 1 else ():
                if (other := owners.setdefault((split, record.photo), path)) != path:
                    raise InputError(f"{home}: both {other} and {path} label {record.photo}; give one of them")
        tree.search.claims.add(source)


def open_coco(path: Path, files: dict[str, Path], folders: Folders) -> Source:
    classes = _Classes()
    splits = {split: partial(_read_split, file, classes, folders) for split, file in files.items()}
    return Source(FORMAT, path, dict(splits), classes.names, classes.ids)


def _is_for_another_task(path: Path, tree: Tree) -> bool:
    if path.name.startswith(_OTHER_TASKS):
        return any(name.startswith("instances") for name in tree.listings[path.parent])
    return path.name.startswith(_WITHOUT_BOXES)


def _looks_like_coco(path: Path, tree: Tree) -> bool:
    """Label Studio's notes.json has categories and no more. Under a telling name, a failed export counts too."""
    has_coco_name = bool(re.search("annotations|instances", path.name))
    is_telling = has_coco_name or bool(split_of(path.stem))
    if tree.has_photo_for(path) and not is_telling:
        return False
    start = head(path).lstrip()
    keys = set(re.findall(rb'"(images|annotations|categories)"\s*:\s*\[', start))
    if start.startswith(b"["):  # another tool's format
        return False
    if not start.startswith(b"{"):
        stems = (Path(name).stem for name in tree.listings[path.parent] if suffix_of(name) == ".json")
        return is_telling and (has_coco_name or path.stem in splits_among(stems)) and path.is_file()
    return len(keys) > 1 or (bool(keys) and (is_telling or path.stat().st_size > HEAD_BYTES))


class _Classes:
    """Numbers categories by rising id. Files of one dataset may use other ids, so they are matched by name."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.ids: list[Id] = []
        self._labels: dict[tuple[str, int], int] = {}

    def add(self, categories: dict[Id, str]) -> dict[Id, int]:
        labels, seen = {}, Counter[str]()
        for category in sorted(categories, key=lambda key: (isinstance(key, str), key)):
            name = categories[category]
            seen[name] += 1  # Roboflow repeats a name for its unused top category
            labels[category] = self._labels.setdefault((name, seen[name]), len(self.names))
            if labels[category] == len(self.names):
                self.names.append(name)
                self.ids.append(category)
        return labels


def _read_split(path: Path, classes: _Classes, folders: Folders, problems: list[Problem]) -> list[Record]:
    content = parse_json(path, _without_masks)
    categories = _by_id(content, "categories", path)
    names = checked_names([category.get("name") for category in categories.values()], path)
    labels = classes.add(dict(zip(categories, names, strict=True)))
    records = _image_records(_by_id(content, "images", path), path, folders)
    boxes: dict[Id, list[Box]] = {image: [] for image in records}
    for place, annotation in enumerate(json_objects(content, "annotations", path, FORMAT)):
        image = _to_id(annotation.get("image_id"))
        if image not in records:
            stated = quoted(annotation.get("image_id"))
            problems.append(Problem(f"{path}, annotations[{place}]: image_id {stated} is not among the images"))
            continue
        with records[image].noting_errors(place):
            boxes[image].append(_box(annotation, labels, place))
    for image, record in records.items():
        record.boxes = np.array(boxes[image], BOX)
    return list(records.values())


def _without_masks(entry: dict[str, Any]) -> dict[str, Any]:
    """Masks are most of COCO's bytes. CVAT has turned a mask and its box already, whatever rotation it notes."""
    if entry.pop("segmentation", None) and isinstance(entry.get("attributes"), dict):
        entry["attributes"].pop("rotation", None)
    return entry


def _to_id(value: Any) -> Id | None:
    """7, 7.0 and "7" are the same id."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 19 and str(int(value)) == value else value
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None


def _by_id(content: Any, key: str, path: Path) -> dict[Id, Any]:
    entries: dict[Id, Any] = {}
    for place, entry in enumerate(json_objects(content, key, path, FORMAT)):
        if (entry_id := _to_id(entry.get("id"))) is None or entry_id in entries:
            cause = "is not a whole number or text" if entry_id is None else "is used twice"
            raise InputError(f"{path}, {key}[{place}]: id {quoted(entry.get('id'))} {cause}")
        entries[entry_id] = entry
    return entries


def _image_records(images: dict[Id, Any], path: Path, folders: Folders) -> dict[Id, Record]:
    sizes = []
    for place, image in enumerate(images.values()):
        try:
            if not isinstance(image.get("file_name"), str):
                raise InputError("it has no file_name")
            sizes.append(to_size(image.get("width"), image.get("height")))
        except InputError as error:
            raise InputError(f"{path}, images[{place}]: {error}") from None
    photos = folders.locate([image["file_name"] for image in images.values()], _photo_folders(path))
    return {
        image: Record(photo, path, stated_size=size, image_id=image, place_format="annotations[{}]")
        for image, photo, size in zip(images, photos, sizes, strict=True)
    }


def _photo_folders(path: Path) -> list[Path]:
    """Where the photos may be, the split's own folders first: `val2017/` for `annotations/instances_val2017.json`."""
    split, places = split_of(path.stem), []
    for root in (path.parent, path.absolute().parent.parent):
        general = [root / name for name in ("", "images", "JPEGImages", "data")]
        subfolders = [each for folder in general for each in sorted(folder.glob("*/"))]
        own = [folder for folder in subfolders if path.stem.endswith(folder.name)]
        own += [folder for folder in subfolders if split and split_of(folder.name) == split]
        places += [*(folder / name for folder in own for name in ("", "images")), *general]
    return places


def _box(annotation: dict[str, Any], labels: dict[Id, int], place: int) -> Box:
    bbox, category = annotation.get("bbox"), _to_id(annotation.get("category_id"))
    if not isinstance(bbox, list) or len(bbox) != 4:
        raise InputError("bbox must be a list of x, y, width, height")
    if category not in labels:
        raise InputError(f"category_id {quoted(annotation.get('category_id'))} is not among the categories")
    x, y, width, height = map(to_number, bbox)
    area = math.nan if annotation.get("area") is None else to_number(annotation["area"])
    crowd = to_number(annotation.get("iscrowd") or 0) != 0
    attributes = annotation["attributes"] if isinstance(annotation.get("attributes"), dict) else {}  # CVAT's
    corners = around_turned((x, y, x + width, y + height), to_number(attributes.get("rotation") or 0))
    return Box(corners, labels[category], place, area, crowd, attributes.get("difficult") is True)
