"""labelme: for each photo a JSON file with named shapes in pixels."""

import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from yolo_cuda.data.formats.geometry import Corners, Objects, around_centre, around_points
from yolo_cuda.data.formats.parsing import head, json_objects, parse_json
from yolo_cuda.data.formats.per_photo import Counterparts, group_by_home, read_source
from yolo_cuda.data.formats.tree import Tree
from yolo_cuda.data.records import BOX, Box, Record, quoted, to_name, to_number, to_size
from yolo_cuda.utils.errors import InputError

FORMAT = "labelme"

_PIECES = ("polygon", "mask")
_OUTLINES = (*_PIECES, "rectangle", "oriented_rectangle", "rotation", "quadrilateral")  # the last two: X-AnyLabeling
_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def is_labelme(path: Path) -> bool:
    """Some writers put the photo itself, as `imageData`, in front of the shapes."""
    return bool(re.search(rb'"(shapes"\s*:\s*\[|imagePath"\s*:|imageData"\s*:)', head(path)))


def find_labelme(tree: Tree) -> None:
    jsons = tree.search.claims.unaccounted(tree.files(".json"))
    if not (known := set(filter(is_labelme, jsons))):
        return
    folders = {path.parent for path in known}
    # A file that was cut off to nothing is still its photo's label file.
    files = [path for path in jsons if path in known or (path.parent in folders and not head(path).strip())]
    photos = Counterparts(tree.photos)
    for home, group in group_by_home(tree, files).items():
        source = read_source(tree, FORMAT, home, group, photos, _read_json)
        if source and any(record.photo != record.source for record in source.all_listed()):
            tree.search.claims.add(source)


def _read_json(record: Record, labels: dict[str, int]) -> str:
    record.place_format = "shapes[{}]"
    content, objects = parse_json(record.source), Objects(record)
    for place, shape in enumerate(json_objects(content, "shapes", record.source, FORMAT)):
        kind = shape.get("shape_type") or "polygon"
        if kind in _WITHOUT_AREA:
            objects.pass_over(place, kind)
            continue
        with record.noting_errors(place):
            corners, name = _corners(kind, shape.get("points")), to_name(shape.get("label"))
            box = Box(corners, labels.setdefault(name, len(labels)), place, difficult=shape.get("difficult") is True)
            objects.add(box, shape.get("group_id") if kind in _PIECES else None)
    record.boxes = np.array(objects.boxes, BOX)
    try:
        record.stated_size = to_size(content.get("imageWidth"), content.get("imageHeight"))
    except InputError as error:
        raise InputError(f"{record.source}: the photo's size {error}") from None
    return str(content.get("imagePath") or "")


def _corners(kind: Any, points: Any) -> Corners:
    if not isinstance(points, list) or not all(isinstance(point, list) and len(point) == 2 for point in points):
        raise InputError("points must be a list of [x, y]")
    values = [to_number(value) for point in points for value in point]
    if kind in _OUTLINES:
        return around_points(values)
    if kind != "circle":
        raise InputError(f"the shape_type {quoted(kind)} is not known")
    if len(points) != 2:
        raise InputError("a circle has two points: its centre, and one on its edge")
    diameter = 2 * math.dist(values[:2], values[2:])
    return around_centre(values[0], values[1], diameter, diameter)
