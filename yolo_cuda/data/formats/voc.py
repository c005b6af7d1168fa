"""Pascal VOC: for each photo an XML file with named boxes in pixels."""

from collections import Counter
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
from xml.parsers.expat import ErrorString

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser

from yolo_cuda.data.formats.folders import (
    MAX_INDEX_BYTES,
    MAX_LABEL_BYTES,
    as_path,
    group_by_split,
    numbered_lines,
    photos_among,
    read_bytes,
    split_of,
    stem_key,
)
from yolo_cuda.data.records import (
    BOX,
    MAX_NAME_LENGTH,
    Box,
    Listing,
    Problem,
    Record,
    SplitReader,
    background,
    checked_names,
    quoted,
    to_number,
)
from yolo_cuda.media.images import is_photo
from yolo_cuda.utils.errors import InputError

_NOT_PHOTOS = ("segmentationclass", "segmentationobject")
_ROLES = ("annotations", "labels", "xml", "xmls", "images", "jpegimages", "imagesets", "main")


class _Node(Element):
    line = 0


class _Counterparts:
    """Finds the files of a path's stem that lie nearest to it, as val/images/1.jpg does to val/annotations/1.xml."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[tuple[str, ...], list[Path]] = {}
        for path in files:
            for key in self._keys(path):
                self._files.setdefault(key, []).append(path)

    def of(self, path: Path) -> list[Path]:
        return next(filter(None, map(self._files.get, self._keys(path))), [])

    @staticmethod
    def _keys(path: Path) -> list[tuple[str, ...]]:
        stem, folders = stem_key(path.stem), path.parts[:-1]
        own = [folder for folder in folders if folder.lower() not in _ROLES]
        split = next(filter(None, map(split_of, reversed(own))), "")
        return [("beside", *folders, stem), ("parallel", *own, stem), ("split", split, stem), (stem,)]


def open_voc_folder(root: Path, files: list[Path]) -> Listing | None:
    """Splits come from `ImageSets`, else from folder names. Classes are numbered in alphabetical order."""
    xmls = [path for path in files if path.suffix.lower() == ".xml"]
    photos = [path for path in photos_among(files) if path.parent.name.lower() not in _NOT_PHOTOS]
    counterparts = _Counterparts(photos)
    if not any(xml.parent.name.lower() == "annotations" or counterparts.of(xml) for xml in xmls):
        return None
    # All are read at once: the class numbers must not depend on which splits a command uses.
    found: dict[str, int] = {}
    records = {xml: record for xml in xmls if (record := _read_record(xml, counterparts, found))}
    if not records:
        return None
    _give_each_photo_one_xml(records)
    names = checked_names(sorted(found), root) if found else []
    renumbered = np.argsort([found[name] for name in names])
    for record in records.values():
        record.boxes["label"] = renumbered[record.boxes["label"]]

    splits: dict[str, SplitReader]
    if image_sets := _image_sets(files):
        splits = {split: partial(_read_image_sets, lists, records) for split, lists in image_sets.items()}
    else:
        unlabelled = group_by_split(sorted({*photos} - {record.photo for record in records.values()}), root)
        splits = {
            split: partial(_with_background, [records[xml] for xml in group], unlabelled.get(split, []))
            for split, group in group_by_split(records, root).items()
        }
    return Listing("Pascal VOC", splits, names)


def _give_each_photo_one_xml(records: dict[Path, Record]) -> None:
    """An XML file whose photo is missing must not take a namesake from another folder."""
    xmls, claims = _Counterparts(records), Counter(record.photo for record in records.values())
    for xml, record in records.items():
        if claims[record.photo] > 1 and xmls.of(record.photo) != [xml]:
            record.errors.append(f"{xml}: there is no photo for it; another XML file describes {record.photo}")


def _image_sets(files: list[Path]) -> dict[str, list[Path]]:
    """VOC's lists for single classes, such as cat_train.txt, are no splits."""
    lists: dict[str, list[Path]] = {}
    for path in files:
        folder = "/".join(path.parent.parts[-2:]).lower()
        if path.suffix.lower() == ".txt" and folder.endswith(("imagesets", "imagesets/main")) and "_" not in path.stem:
            lists.setdefault(split_of(path.stem) or path.stem, []).append(path)
    return lists


def _read_image_sets(lists: list[Path], records: dict[Path, Record], problems: list[Problem]) -> list[Record]:
    xmls, chosen = _Counterparts(records), []
    for path in lists:
        for number, line in numbered_lines(path, MAX_INDEX_BYTES):
            entry = as_path(line)
            has_ending = is_photo(entry) or entry.suffix.lower() == ".xml"
            found = xmls.of(path.parent / (entry if has_ending else f"{entry}.xml"))
            if len(found) == 1:
                chosen.append(records[found[0]])
            else:
                count = "several XML files" if found else "no XML file"
                problems.append(Problem(f"{path}, line {number}: {count} for {quoted(line)}"))
    return chosen


def _with_background(records: list[Record], unlabelled: list[Path], problems: list[Problem]) -> list[Record]:
    folders = {record.photo.parent for record in records}
    return records + background([photo for photo in unlabelled if photo.parent in folders], problems)


def _read_record(xml: Path, photos: _Counterparts, labels: dict[str, int]) -> Record | None:
    """None for XML of another kind that belongs to no photo."""
    record, boxes = Record(xml, xml), []
    candidates = photos.of(xml)
    record.photo = next(iter(candidates), xml)
    with record.noting_errors():
        annotation = _parse(xml)
        if annotation.tag != "annotation":
            if not candidates:
                return None
            raise InputError(f"{xml}: expected <annotation> at the top, got {quoted(annotation.tag)}")
        for item in annotation.findall("object"):
            with record.noting_errors(item.line):
                boxes.append(_box(item, labels))
        if (size := annotation.find("size")) is not None:
            with record.noting_errors(size.line):
                width, height = (to_number(_text(size, side) or 0) for side in ("width", "height"))
                record.stated_size = (width, height) if width > 0 and height > 0 else None
        record.photo = _photo_of(xml, candidates, as_path(_text(annotation, "filename")), photos)
    record.boxes = np.array(boxes, BOX)
    return record


def _photo_of(xml: Path, same_stem: list[Path], stated: Path, photos: _Counterparts) -> Path:
    """The XML's own name comes first, since <filename> goes stale when files are renamed."""
    found = same_stem or photos.of(xml.parent / stated.name)
    if len(found) > 1:
        found = [photo for photo in found if photo.name == stated.name] or found
    if len(found) != 1:
        raise InputError(
            f"{xml}: " + (f"it fits both {found[0]} and {found[1]}" if found else "there is no photo for it")
        )
    return found[0]


def _parse(xml: Path) -> Any:
    def make_node(tag: str, attributes: dict[str, str]) -> _Node:
        node = _Node(tag.rpartition("}")[2].lower(), attributes)
        node.line = expat.CurrentLineNumber
        return node

    parser = XMLParser(target=TreeBuilder(element_factory=make_node))
    expat, content = parser.parser, read_bytes(xml, MAX_LABEL_BYTES)
    try:
        parser.feed(content)
        return parser.close()
    except DefusedXmlException:
        raise InputError(f"{xml}, line {expat.CurrentLineNumber}: XML entities are never expanded") from None
    except ParseError as error:
        raise InputError(f"{xml}, line {error.position[0]}: not valid XML ({ErrorString(error.code)})") from None
    except (ValueError, LookupError):
        raise InputError(f"{xml}, line 1: its encoding is not supported; save the file as UTF-8") from None


def _text(parent: Element, tag: str) -> str:
    return parent.findtext(tag, "").strip()


def _box(item: _Node, labels: dict[str, int]) -> Box:
    if not 0 < len(name := _text(item, "name")) <= MAX_NAME_LENGTH:
        raise InputError(f"the object needs a <name> of 1 to {MAX_NAME_LENGTH} characters")
    sides = {side: _text(item, f"bndbox/{side}") for side in ("xmin", "ymin", "xmax", "ymax")}
    if missing := [side for side, text in sides.items() if not text]:
        raise InputError(f"the object has no <bndbox> with <{missing[0]}>")
    x1, y1, x2, y2 = map(to_number, sides.values())
    difficult = _text(item, "difficult").lower() in ("1", "1.0", "true")
    return Box((x1, y1, x2, y2), labels.setdefault(name, len(labels)), item.line, difficult=difficult)
