"""COCO JSON: one file for each split, with lists of images, categories and annotations."""

import json
import math
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from yolo_cuda.data.formats.folders import MAX_INDEX_BYTES, UNSPLIT, Folders, group_by_split, read_bytes, split_of
from yolo_cuda.data.records import BOX, Box, Listing, Problem, Record, checked_names, quoted, to_number
from yolo_cuda.utils.errors import InputError

Id = int | str

_OTHER_TASKS = ("captions", "person_keypoints", "panoptic", "stuff", "image_info")
_SNIFF_BYTES = 1 << 16


def open_coco_folder(root: Path, files: list[Path]) -> Listing | None:
    jsons = [path for path in files if path.suffix.lower() == ".json" and not path.name.startswith(_OTHER_TASKS)]
    groups = group_by_split(filter(_looks_like_coco, jsons), root, by_name=True)
    if len(groups) > 1:
        groups.pop(UNSPLIT, None)  # the file that the splits were cut from
    for split, group in groups.items():
        if len(group) > 1:
            raise InputError(f"{root}: both {group[0]} and {group[1]} could be the split {split!r}; give one of them")
    return open_coco({split: group[0] for split, group in groups.items()}) if groups else None


def open_coco(files: dict[str, Path]) -> Listing:
    classes = _Classes()
    splits = {split: partial(_read_split, path, classes) for split, path in files.items()}
    return Listing("COCO", dict(splits), classes.names, classes.ids)


def _looks_like_coco(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_SNIFF_BYTES).replace(b"\0", b"")
    is_failed_export = not start.strip() and ("annotations" in path.name or split_of(path.stem) is not None)
    return is_failed_export or bool(re.search(rb'"(images|annotations|categories)"\s*:\s*\[', start))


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


def _read_split(path: Path, classes: _Classes, problems: list[Problem]) -> list[Record]:
    content = _load(path)
    categories = _by_id(content, "categories", path)
    names = checked_names([category.get("name") for category in categories.values()], path)
    labels = classes.add(dict(zip(categories, names, strict=True)))
    records = _image_records(_by_id(content, "images", path), path)
    boxes: dict[Id, list[Box]] = {image: [] for image in records}
    for place, annotation in enumerate(_entries(content, "annotations", path)):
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


def _load(path: Path) -> Any:
    def without_masks(entry: dict[str, Any]) -> dict[str, Any]:
        entry.pop("segmentation", None)  # most of COCO's bytes
        return entry

    content = read_bytes(path, MAX_INDEX_BYTES)
    try:
        return json.loads(content, object_hook=without_masks)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}, column {error.colno})") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: the JSON is nested too deeply or holds an overlong number") from None


def _entries(content: Any, key: str, path: Path) -> list[dict[str, Any]]:
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path}: not COCO labels, which hold a list of objects under {key!r}")
    return entries


def _to_id(value: Any) -> Id | None:
    """7, 7.0 and "7" are the same id."""
    if isinstance(value, str):
        return int(value) if value.isdecimal() and len(value) < 19 and str(int(value)) == value else value
    return int(value) if isinstance(value, int) or (isinstance(value, float) and value.is_integer()) else None


def _by_id(content: Any, key: str, path: Path) -> dict[Id, Any]:
    entries: dict[Id, Any] = {}
    for place, entry in enumerate(_entries(content, key, path)):
        if (entry_id := _to_id(entry.get("id"))) is None or entry_id in entries:
            cause = "is not a whole number or text" if entry_id is None else "is used twice"
            raise InputError(f"{path}, {key}[{place}]: id {quoted(entry.get('id'))} {cause}")
        entries[entry_id] = entry
    return entries


def _image_records(images: dict[Id, Any], path: Path) -> dict[Id, Record]:
    sizes = []
    for place, image in enumerate(images.values()):
        try:
            if not isinstance(image.get("file_name"), str):
                raise InputError("it has no file_name")
            width, height = (to_number(image.get(side) or 0) for side in ("width", "height"))
        except InputError as error:
            raise InputError(f"{path}, images[{place}]: {error}") from None
        sizes.append((width, height) if width > 0 and height > 0 else None)
    photos = Folders().locate([image["file_name"] for image in images.values()], _photo_folders(path))
    return {
        image: Record(photo, path, stated_size=size, image_id=image)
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
    return Box((x, y, x + width, y + height), labels[category], place, area, crowd)
