"""What the values of a YOLO row are where it has more than a class and a box. Only a whole dataset can tell."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_cuda.data.formats.geometry import Corners, around_centre, around_points
from yolo_cuda.data.formats.parsing import MAX_LABEL_BYTES, numbered_lines
from yolo_cuda.data.records import to_number
from yolo_cuda.utils.errors import InputError

READINGS = ("box", "polygon")
PIXELS_ABOVE = 2

_SAMPLED_ROWS = 2_000
_STRIDE = 61  # through the files, so that the first rows come from all over the dataset
_MOST = 0.75
_SLACK = 0.05  # of the photo, by which a box may stick out of it and a keypoint out of its box
_MAX_CORNERS = 200  # of an outline that is tested for crossings


class Reading(NamedTuple):
    """How long rows are read. Five values after the class are never a polygon."""

    is_polygon: bool
    remark: str = ""

    def corners(self, values: list[float]) -> Corners:
        """From the values after the class."""
        is_polygon = self.is_polygon and len(values) >= 6
        used = values[: len(values) // 2 * 2 if is_polygon else 4]  # an odd one out is a confidence or a track id
        if max(used) > PIXELS_ABOVE:
            raise InputError(f"{max(used):g} looks like pixels; YOLO labels are fractions of the photo's sides, 0 to 1")
        if is_polygon and not _is_in_range(used):
            raise InputError("among polygons, this row holds 2 or -1 as keypoints do; keep the two kinds apart")
        return around_points(used) if is_polygon else around_centre(*used)


class _Row(NamedTuple):
    file: Path
    line: int
    values: list[float]  # after the class


def decide_reading(files: Sequence[Path]) -> Reading:
    """Raises `InputError` unless exactly one reading fits the long rows of these label files."""
    rows = list(islice(_long_rows(files), _SAMPLED_ROWS))
    remarks = []
    if short := [row for row in rows if len(row.values) == 5]:
        remarks.append(f"{short[0].file}: the sixth value of its rows is taken for {_sixth_value(short)}, and ignored")
    long = [row for row in rows if len(row.values) > 5]
    is_polygon = bool(long) and _are_polygons(long)
    if long and not is_polygon:
        remarks.append(f"{long[0].file}: its rows are taken for a box and keypoints or other values, which are ignored")
    return Reading(is_polygon, "; ".join(remarks))


def _long_rows(files: Sequence[Path]) -> Iterator[_Row]:
    """Faults are passed over: they are reported when their file is read for its boxes."""
    for file in (file for start in range(_STRIDE) for file in files[start::_STRIDE]):
        with suppress(InputError, OSError):
            for number, line in numbered_lines(file, MAX_LABEL_BYTES):
                if len(fields := line.partition("#")[0].split()) > 5:
                    values = [to_number(field) for field in fields[1:]]
                    if max(values[:4]) <= PIXELS_ABOVE:
                        yield _Row(file, number, values)


def _sixth_value(rows: list[_Row]) -> str:
    """An angle, or a confidence in front of the box, would make the box another."""
    as_first, as_last = (sum(_starts_with_box(row.values[start:]) for row in rows) for start in (0, 1))
    if as_first >= max(_MOST * len(rows), as_last):
        if all(0 <= row.values[4] <= 1 for row in rows):
            return "a confidence"
        ids = [(row.file, row.values[4]) for row in rows if row.values[4] != -1]
        if all(value >= 0 and value.is_integer() for _, value in ids) and len(set(ids)) == len(ids):
            return "a track id"
    cause = "rows of six values are neither a box and a confidence nor a box and a track id"
    raise _undecided(rows[0], cause, "if the first five are class cx cy w h and the sixth is no angle, choose box")


def _are_polygons(rows: list[_Row]) -> bool:
    lengths = {len(row.values) for row in rows}
    is_ragged = max(lengths) - min(lengths) > 1  # keypoints are always as many, though a track id may be missing
    in_range = _mostly(_is_in_range, rows) if is_ragged else all(_is_in_range(row.values) for row in rows)
    has_boxes = _mostly(_starts_with_box, rows)
    if in_range and (is_ragged or all(_is_parallelogram(row.values) for row in rows)):
        polygon_fits = True
        box_fits = is_ragged and has_boxes and _mostly(_has_keypoints, rows) and not _mostly(_is_outline, rows)
    else:
        polygon_fits = in_range and _mostly(_is_outline, rows)
        box_fits = has_boxes and (not polygon_fits or _mostly(_has_keypoints, rows))
    if polygon_fits == box_fits:
        readings = "a box followed by keypoints or other values", "a polygon"
        cause = "fit both {} and {}" if box_fits else "fit neither {} nor {}"
        raise _undecided(rows[0], f"rows of {len(rows[0].values) + 1} values {cause.format(*readings)}", "choose one")
    return polygon_fits


def _undecided(row: _Row, cause: str, advice: str) -> InputError:
    return InputError(f"{row.file}, line {row.line}: {cause}; {advice} with --yolo-rows box|polygon (yolo_rows)")


def _mostly(test: Callable[[list[float]], bool], rows: list[_Row]) -> bool:
    return sum(test(row.values) for row in rows) >= _MOST * len(rows)


def _starts_with_box(values: list[float]) -> bool:
    x1, y1, x2, y2 = around_centre(*values[:4])
    return -_SLACK <= x1 <= x2 <= 1 + _SLACK and -_SLACK <= y1 <= y2 <= 1 + _SLACK


def _is_in_range(values: list[float]) -> bool:
    """Keypoints give themselves away by the visibility 2, or by -1 for a missing one."""
    return all(-1 < value < 2 for value in values[: len(values) // 2 * 2])


def _has_keypoints(values: list[float]) -> bool:
    """Whether the values after the box are points in it, each perhaps with a visibility. Three may be anything."""
    x1, y1, x2, y2 = around_centre(*values[:4])

    def are_inside(points: Iterable[tuple[float, float]]) -> bool:
        inside = [x1 - _SLACK <= x <= x2 + _SLACK and y1 - _SLACK <= y <= y2 + _SLACK for x, y in points if x or y]
        return sum(inside) >= _MOST * len(inside)

    steps = [step for step in (2, 3) if (len(values) - 4) % step <= 1]
    return len(values) < 8 or any(are_inside(zip(values[4::step], values[5::step], strict=False)) for step in steps)


def _points(values: list[float]) -> np.ndarray:
    """As complex numbers, without repeats such as a closing point."""
    points = np.array(values[: len(values) // 2 * 2]).view(complex)
    return points[points != np.roll(points, 1)]


def _is_parallelogram(values: list[float]) -> bool:
    """As a turned box is, after the photo's sides have been scaled to 1."""
    if len(points := _points(values)) != 4:
        return False
    a, b, c, d = points
    return min(abs(a + c - b - d), abs(a + d - b - c)) < 0.02 * np.abs(points - a).max()


def _is_outline(values: list[float]) -> bool:
    """Whether no two edges cross."""
    starts = _points(values)[:_MAX_CORNERS]
    edges = np.roll(starts, -1) - starts
    sides = (edges.conj()[:, None] * (starts - starts[:, None])).imag  # of each edge, for each point
    straddles = sides * np.roll(sides, -1, axis=1) < -1e-18
    return not (straddles & straddles.T).any()
