"""CVAT's own XML, "for images" and "for video": one file with the shapes of all photos, in pixels."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from yolo_cuda.data.formats.folders import as_path, is_folder
from yolo_cuda.data.formats.geometry import Corners, Objects, around_centre, around_points, around_turned
from yolo_cuda.data.formats.parsing import MAX_INDEX_BYTES, parse_xml, text_of
from yolo_cuda.data.formats.splits import splits_among
from yolo_cuda.data.formats.tree import Search, Tree
from yolo_cuda.data.formats.voc import top_tag
from yolo_cuda.data.records import BOX, Box, Record, checked_names, quoted, to_name, to_number, to_size
from yolo_cuda.data.source import Source, listing
from yolo_cuda.media.photos import PHOTO_SUFFIXES, is_photo
from yolo_cuda.utils.errors import InputError

FORMAT = "CVAT"

_PIECES = ("polygon", "mask")
_WITHOUT_AREA = ("polyline", "points", "skeleton")
_CUBOID_POINTS = [f"{axis}{corner}{face}" for face in "12" for corner in ("tl", "bl", "tr", "br") for axis in "xy"]


class _Frame(NamedTuple):
    """One photo's shapes, each with its class name."""

    element: Any  # its <image>, or the first <track> that reaches it
    name: str
    shapes: list[tuple[Any, str | None]]


def find_cvat(tree: Tree) -> None:
    """An `annotations.xml` without any tag is a failed export."""
    xmls = tree.search.claims.unaccounted(tree.files(".xml"))
    xmls = [xml for xml in xmls if (top_tag(xml) or xml.stem) == "annotations"]
    for xml, split in tree.splits_of_files(xmls).items():
        if (source := open_cvat(xml, split, tree.search)).splits:
            tree.search.claims.account_for(xml)
            tree.search.claims.add(source)


def open_cvat(path: Path, split: str, search: Search) -> Source:
    """`split` is for the photos whose subset names none."""
    root = parse_xml(path, MAX_INDEX_BYTES)
    if root.tag != "annotations":
        raise InputError(f"{path}: not CVAT's XML, which has <annotations> at the top; give a VOC dataset's folder")
    kinds = {text_of(label, "name"): text_of(label, "type") for label in root.iterfind("meta/*/labels/label")}
    parts = {
        text_of(label, "name") for label in root.iterfind("meta/*/labels/label[parent]") if text_of(label, "parent")
    }
    declared = (name for name, kind in kinds.items() if kind not in ("tag", *_WITHOUT_AREA) and name not in parts)
    labels = {name: label for label, name in enumerate(declared)}
    subsets: dict[str, list[_Frame]] = {}
    for frame in (*_images(root), *_tracked_frames(root, path)):
        subsets.setdefault(frame.element.get("subset", ""), []).append(frame)
    named = splits_among(subsets)
    splits: dict[str, list[Record]] = {}
    for subset, frames in subsets.items():
        photos = _locate([frame.name for frame in frames], path, subset, search)
        records = [_record(path, photo, frame, labels) for photo, frame in zip(photos, frames, strict=True)]
        splits.setdefault(named.get(subset, split), []).extend(records)
    names = checked_names(list(labels), path) if labels else []
    return Source(FORMAT, path, {name: listing(records) for name, records in splits.items()}, names)


def _images(root: Any) -> Iterator[_Frame]:
    for image in root.findall("image"):
        yield _Frame(image, image.get("name", ""), [(shape, shape.get("label")) for shape in image])


def _tracked_frames(root: Any, path: Path) -> Iterator[_Frame]:
    """The export has a shape for every frame that a track is in. The other frames beside it show no object."""
    frames: dict[tuple[str, str], _Frame] = {}
    tracks = root.findall("track")
    for track in tracks:
        for shape in track:
            if shape.get("outside") != "1":
                name = f"frame_{shape.get('frame', ''):0>6}"
                frame = frames.setdefault((track.get("subset", ""), name), _Frame(track, name, []))
                frame.shapes.append((shape, track.get("label")))
    for subset, track in {track.get("subset", ""): track for track in tracks}.items():
        folder = next(filter(is_folder, _photo_folders(path, subset)))
        for photo in folder.iterdir():
            if is_photo(photo) and re.fullmatch(r"frame_\d+", photo.stem):
                frames.setdefault((subset, photo.stem), _Frame(track, photo.stem, []))
    return (frames[key] for key in sorted(frames))


def _photo_folders(path: Path, subset: str) -> list[Path]:
    images = path.parent / "images"
    return [images / subset, images, path.parent / subset, path.parent]


def _locate(names: list[str], path: Path, subset: str, search: Search) -> list[Path]:
    """A video's frames are named without their ending."""
    bases = [*_photo_folders(path, subset), path.absolute().parent.parent / "images"]

    def with_ending(name: str) -> str:
        if is_photo(stated := as_path(name)):
            return name
        found = (
            each for base in bases for each in search.folders.find(base / stated.parent, stated.name, PHOTO_SUFFIXES)
        )
        return name + next(found, Path()).suffix

    return search.folders.locate(list(map(with_ending, names)), bases)


def _record(path: Path, photo: Path, frame: _Frame, labels: dict[str, int]) -> Record:
    record = Record(photo, path, line=frame.element.line)
    objects = Objects(record)
    with record.noting_errors(frame.element.line):
        record.stated_size = to_size(frame.element.get("width"), frame.element.get("height"))
    for shape, name in frame.shapes:
        if shape.tag in _WITHOUT_AREA:
            objects.pass_over(shape.line, shape.tag)
        elif shape.tag != "tag":
            with record.noting_errors(shape.line):
                box = Box(_corners(shape), labels.setdefault(to_name(name), len(labels)), shape.line)
                is_piece = shape.tag in _PIECES and shape.get("group_id", "0") != "0"
                objects.add(box, shape.get("group_id") if is_piece else None)
    record.boxes = np.array(objects.boxes, BOX)
    return record


def _corners(shape: Any) -> Corners:
    def numbers(*keys: str) -> list[float]:
        if missing := [key for key in keys if key not in shape.attrib]:
            raise InputError(f"the <{shape.tag}> has no {missing[0]}")
        return [to_number(shape.get(key)) for key in keys]

    rotation = to_number(shape.get("rotation") or 0)
    match shape.tag:
        case "box":
            x1, y1, x2, y2 = numbers("xtl", "ytl", "xbr", "ybr")
            return around_turned((x1, y1, x2, y2), rotation)
        case "ellipse":
            x, y, radius_x, radius_y = numbers("cx", "cy", "rx", "ry")
            return around_turned(around_centre(x, y, 2 * radius_x, 2 * radius_y), rotation, is_ellipse=True)
        case "polygon":
            return around_points([to_number(value) for value in re.findall(r"[^,;]+", shape.get("points", ""))])
        case "mask":
            left, top, width, height = numbers("left", "top", "width", "height")
            return left, top, left + width, top + height
        case "cuboid":
            return around_points(numbers(*_CUBOID_POINTS))
    raise InputError(f"the shape {quoted(shape.tag)} is not known")
