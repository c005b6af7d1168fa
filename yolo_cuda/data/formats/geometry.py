"""The upright boxes around the shapes that labelling tools draw."""

import math
from collections.abc import Hashable, Sequence

from yolo_cuda.data.records import Box, Record
from yolo_cuda.utils.errors import InputError

Corners = tuple[float, float, float, float]


def around_points(values: Sequence[float]) -> Corners:
    """From x, y, x, y, ..."""
    if len(values) < 4 or len(values) % 2:
        raise InputError("a shape needs at least two points, each with x and y")
    xs, ys = values[0::2], values[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def around_centre(x: float, y: float, width: float, height: float) -> Corners:
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2


def around_turned(corners: Corners, degrees: float, is_ellipse: bool = False) -> Corners:
    """CVAT writes a box or an ellipse as it lies before it is turned about its centre."""
    x1, y1, x2, y2 = corners
    width, height = x2 - x1, y2 - y1
    if not degrees or min(width, height) < 0:  # an inverted box stays so, and is reported
        return corners
    cos, sin = (round(abs(part(math.radians(degrees))), 15) for part in (math.cos, math.sin))
    reaches = (width * cos, height * sin), (width * sin, height * cos)
    sides = (math.hypot(*reach) if is_ellipse else sum(reach) for reach in reaches)
    return around_centre((x1 + x2) / 2, (y1 + y2) / 2, *sides)


class Objects:
    """Gathers one photo's boxes from its shapes."""

    def __init__(self, record: Record) -> None:
        self.record = record
        self._boxes: dict[Hashable, Box] = {}

    @property
    def boxes(self) -> list[Box]:
        return list(self._boxes.values())

    def add(self, box: Box, group: object = None) -> None:
        """Shapes of one class and `group` are the visible pieces of one object."""
        key = len(self._boxes) if group is None else (box.label, str(group))
        if first := self._boxes.get(key):
            box = first._replace(xyxy=around_points([*first.xyxy, *box.xyxy]))
        self._boxes[key] = box

    def pass_over(self, place: int, kind: str) -> None:
        self.record.warnings += (f"{self.record.where(place)}: a {kind} shape encloses nothing, so it gives no box",)
