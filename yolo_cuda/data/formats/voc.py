"""Pascal VOC: for each photo an XML file with named boxes in pixels."""

import re
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from yolo_cuda.common.class_names import read_names
from yolo_cuda.data.formats.folders import as_path
from yolo_cuda.data.formats.geometry import around_turned
from yolo_cuda.data.formats.parsing import MAX_INDEX_BYTES, MAX_LABEL_BYTES, head, numbered_lines, parse_xml, text_of
from yolo_cuda.data.formats.per_photo import Counterparts, group_by_home, read_source, renumber
from yolo_cuda.data.formats.splits import UNSPLIT, split_of
from yolo_cuda.data.formats.tree import Tree
from yolo_cuda.data.records import BOX, Box, Problem, Record, checked_names, quoted, to_name, to_number, to_size
from yolo_cuda.data.source import Source
from yolo_cuda.media.photos import is_photo
from yolo_cuda.utils.errors import InputError

FORMAT = "Pascal VOC"
CLASS_ORDER_FILE = "class_order.txt"  # `convert` writes it, since VOC itself has no list of classes

_TOP_TAG = re.compile(rb"<(?:\w+:)?([A-Za-z_][\w.-]*)")
_TRUE = ("1", "1.0", "true")


def top_tag(xml: Path) -> str:
    """Empty where the file has none."""
    match = _TOP_TAG.search(re.sub(rb"<!--.*?(-->|$)", b"", head(xml), flags=re.DOTALL))
    return match[1].decode().lower() if match else ""


def find_voc(tree: Tree) -> None:
    """Splits come from `ImageSets`, else from folder names."""
    if not (xmls := tree.files(".xml")):
        return
    photos, image_sets = Counterparts(tree.photos), _image_sets(tree)
    xmls = [xml for xml in xmls if photos.of(xml) or top_tag(xml) in ("annotation", "")]
    homes = group_by_home(tree, xmls, image_sets.keys())
    for home in image_sets.keys() - homes.keys():  # its XML files are in folders of other names
        below = [each for each in homes if home in each.parents and each not in image_sets]
        homes[home] = [xml for each in below for xml in homes.pop(each)]
    for home, files in sorted(homes.items()):
        is_voc = any(top_tag(xml) == "annotation" or _is_in_annotations(xml) for xml in files)
        if is_voc and (source := read_source(tree, FORMAT, home, files, photos, _read_xml)):
            _add(tree, source, files, image_sets.get(home, {}))


def _add(tree: Tree, source: Source, xmls: list[Path], image_sets: dict[str, list[Path]]) -> None:
    records = {record.source: record for record in source.all_listed() if not record.is_background}
    if not any(record.photo != xml or _is_in_annotations(xml) for xml, record in records.items()):
        return  # stray files without photos
    if CLASS_ORDER_FILE in tree.listings[source.path]:
        _order_classes(source, records.values(), source.path / CLASS_ORDER_FILE)
    if image_sets:
        read = partial(_read_image_sets, Counterparts(xmls), records)
        splits = {split: partial(read, lists) for split, lists in image_sets.items()}
        source = Source(FORMAT, source.path, dict(splits), source.names, is_ordered=source.is_ordered)
    tree.search.claims.add(source)
    for xml in sorted(records.keys() - {record.source for record in source.all_listed()}) if image_sets else ():
        tree.search.claims.leave_out(source, records[xml].photo, xml)


def _is_in_annotations(xml: Path) -> bool:
    return xml.parent.name.lower() == "annotations"


def _order_classes(source: Source, records: Iterable[Record], file: Path) -> None:
    found = source.names or []
    source.names, source.is_ordered = checked_names(list(dict.fromkeys([*read_names(file), *found])), file), True
    renumber(records, found, source.names)


def _image_sets(tree: Tree) -> dict[Path, dict[str, list[Path]]]:
    """The lists by their dataset's folder and split. Those for single classes, such as cat_train.txt, are no splits."""
    homes: dict[Path, dict[str, list[Path]]] = {}
    for folder, names in tree.listings.items():
        sets = folder.parent if folder.name.lower() == "main" else folder
        if sets.name.lower() == "imagesets" and (home := sets.parent) in tree.listings:
            for path in map(folder.joinpath, names):
                tree.search.claims.account_for(path)
                if path.suffix.lower() == ".txt" and "_" not in path.stem:
                    in_folder = tree.split_of(home)  # CVAT's default.txt may lie in a folder called val
                    split = split_of(path.stem) or (path.stem if in_folder == UNSPLIT else in_folder)
                    homes.setdefault(home, {}).setdefault(split, []).append(path)
    return homes


def _read_image_sets(
    xmls: Counterparts, records: dict[Path, Record], lists: list[Path], problems: list[Problem]
) -> list[Record]:
    chosen = []
    for path in lists:
        for number, line in numbered_lines(path, MAX_INDEX_BYTES):
            entry = as_path(line)
            has_ending = is_photo(entry) or entry.suffix.lower() == ".xml"
            found = xmls.of(path.parent / f"{entry}.xml") or (xmls.of(path.parent / entry) if has_ending else [])
            if len(found) != 1:
                count = "several XML files" if found else "no XML file"
                problems.append(Problem(f"{path}, line {number}: {count} for {quoted(line)}"))
            elif found[0] in records:  # else its photo has labels of a format that comes first
                chosen.append(records[found[0]])
    return chosen


def _read_xml(record: Record, labels: dict[str, int]) -> str:
    annotation, boxes = parse_xml(record.source, MAX_LABEL_BYTES), []
    if annotation.tag != "annotation":
        raise InputError(f"{record.source}: expected <annotation> at the top, got {quoted(annotation.tag)}")
    for item in annotation.findall("object"):
        with record.noting_errors(item.line):
            boxes.append(_box(item, labels))
    record.boxes = np.array(boxes, BOX)
    if (size := annotation.find("size")) is not None:
        with record.noting_errors(size.line):
            record.stated_size = to_size(text_of(size, "width"), text_of(size, "height"))
    return text_of(annotation, "filename")


def _box(item: Any, labels: dict[str, int]) -> Box:
    name, bndbox = to_name(text_of(item, "name")), item.find("bndbox")
    sides = {side: "" if bndbox is None else text_of(bndbox, side) for side in ("xmin", "ymin", "xmax", "ymax")}
    if missing := [side for side, text in sides.items() if not text]:
        raise InputError(f"the object has no <bndbox> with <{missing[0]}>")
    x1, y1, x2, y2 = map(to_number, sides.values())
    pairs = (each for group in item.findall("attributes") for each in group)  # CVAT's
    attributes = {text_of(each, "name"): text_of(each, "value") for each in pairs}
    return Box(
        around_turned((x1, y1, x2, y2), to_number(attributes.get("rotation") or 0)),
        labels.setdefault(name, len(labels)),
        item.line,
        crowd=(crowd := attributes.get("iscrowd", "").lower() in _TRUE),
        difficult=not crowd and text_of(item, "difficult").lower() in _TRUE,
    )
