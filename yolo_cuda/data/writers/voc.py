"""Pascal VOC in its own layout: `JPEGImages`, `Annotations` and `ImageSets/Main`."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np

from yolo_cuda.data.formats.splits import UNSPLIT
from yolo_cuda.data.formats.voc import CLASS_ORDER_FILE
from yolo_cuda.data.split import Split
from yolo_cuda.data.writers.photos import adding_photo
from yolo_cuda.utils.errors import InputError

_NOT_XML = re.compile(r"[\x00-\x08\n-\x1f\ud800-\udfff\ufffe\uffff]")


def write_voc(folder: Path, splits: Sequence[Split], names: Sequence[str], advance: Callable[[], None]) -> None:
    """A crowd is marked as difficult, which other tools know, and by an attribute that is read back as a crowd."""
    _require_writable(splits, names)
    for split in splits:
        stems = []
        for index, photo in enumerate(split.photos):
            with adding_photo(photo, photo.name, folder / "JPEGImages", folder / "Annotations", ".xml") as (path, xml):
                annotation = _annotation(path.name, split.sizes[index].tolist(), split.boxes_of(index), names)
                ElementTree(annotation).write(xml, encoding="utf-8")
            stems.append(path.stem)
            advance()
        if split.name != UNSPLIT:
            _write_lines(folder / "ImageSets" / "Main" / f"{split.name}.txt", stems)
    _write_lines(folder / CLASS_ORDER_FILE, list(dict.fromkeys(names)))


def _require_writable(splits: Sequence[Split], names: Sequence[str]) -> None:
    if name := next(filter(_NOT_XML.search, names), None):
        raise InputError(f"the class {name!r} has a control character, which VOC's XML cannot hold; rename it")
    used = {label for split in splits for label in np.unique(split.boxes["label"]).tolist()}
    for name, count in Counter(names[label] for label in used).items():
        if count > 1:
            raise InputError(f"{count} classes are called {name!r}, and VOC knows classes only by name; rename them")


def _annotation(file_name: str, size: list[int], boxes: np.ndarray, names: Sequence[str]) -> Element:
    root = Element("annotation")
    _fill(root, {"folder": "JPEGImages", "filename": file_name})
    _fill(root, {"size": {"width": size[0], "height": size[1], "depth": 3}, "segmented": 0})
    for box in boxes:
        sides = {
            side: f"{value:.12g}" for side, value in zip(("xmin", "ymin", "xmax", "ymax"), box["xyxy"], strict=True)
        }
        difficult = int(box["difficult"] or box["crowd"])
        item = {"name": names[box["label"]], "pose": "Unspecified", "truncated": 0, "difficult": difficult}
        crowd = {"attributes": {"attribute": {"name": "iscrowd", "value": 1}}} if box["crowd"] else {}
        _fill(root, {"object": {**item, "bndbox": sides, **crowd}})
    indent(root)
    return root


def _fill(parent: Element, content: Mapping[str, Any]) -> None:
    for tag, value in content.items():
        if isinstance(value, dict):
            _fill(SubElement(parent, tag), value)
        else:
            SubElement(parent, tag).text = str(value)


def _write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
