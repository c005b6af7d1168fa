"""Compares a photo's boxes with the photo."""

import numpy as np

from yolo_cuda.data.records import Problem, Record, warning
from yolo_cuda.media.photos import PhotoInfo

# For each EXIF orientation that swaps the sides: whether x and y also run backwards in the upright photo.
_REVERSED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def boxes_in_pixels(record: Record, photo: PhotoInfo, problems: list[Problem]) -> np.ndarray:
    """The record's boxes on the upright photo. Whatever is wrong with them goes to `problems`."""
    boxes, size = record.boxes.copy(), (photo.width, photo.height)
    corners = boxes["xyxy"]
    if record.normalized:
        corners *= size * 2
    elif len(boxes) and record.stated_size not in (None, size):
        if record.stated_size == size[::-1] and photo.orientation in _REVERSED:
            corners[:] = _turned_upright(corners, photo)
            cause = f"its size in {record.source} is that before the EXIF turn, so its boxes are turned with it"
            problems.append(warning(f"{record.photo}: {cause}"))
        else:
            stated = "x".join(f"{side:g}" for side in record.stated_size or ())
            cause = f"the labels are for a photo of {stated}, but {record.photo} is {size[0]}x{size[1]}"
            problems.append(Problem(f"{record.source}: {cause}; correct the size or the photo"))
            return boxes
    rows = corners.tolist()
    for place, (x1, y1, x2, y2) in zip(boxes["place"].tolist(), rows, strict=True):
        if fault := _fault(x1, y1, x2, y2, *size):
            box = f"the box from ({x1:.6g}, {y1:.6g}) to ({x2:.6g}, {y2:.6g})"
            problems.append(Problem(f"{record.where(place)}: {box} {fault.message}", fault.is_error))
    return boxes if len(set(map(tuple, rows))) == len(rows) else _without_repeats(record, boxes, problems)


def _without_repeats(record: Record, boxes: np.ndarray, problems: list[Problem]) -> np.ndarray:
    """A detector finds an object once, so in evaluation its repeat would be a certain miss."""
    firsts: dict[tuple[object, ...], int] = {}
    for index, box in enumerate(boxes):
        if firsts.setdefault((*box["xyxy"], box["label"], box["crowd"]), index) != index:
            problems.append(warning(f"{record.where(box['place'])}: a duplicate of an earlier box, so it is dropped"))
    return boxes[list(firsts.values())]


def _turned_upright(corners: np.ndarray, photo: PhotoInfo) -> np.ndarray:
    points = corners.reshape(-1, 2, 2)[..., ::-1]
    return np.where(_REVERSED[photo.orientation], (photo.width, photo.height) - points[:, ::-1], points).reshape(-1, 4)


def _fault(x1: float, y1: float, x2: float, y2: float, width: int, height: int) -> Problem | None:
    if x2 < x1 or y2 < y1:
        return Problem("has a negative width or height")
    if x2 == x1 or y2 == y1:
        return warning("has no area, so it is not trained on")
    if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
        return Problem(f"lies outside the {width}x{height} photo")
    if x1 < -width or y1 < -height or x2 > 2 * width or y2 > 2 * height:
        return Problem(f"reaches far outside the {width}x{height} photo")
    if x2 <= 1 and y2 <= 1 and (x2 - x1) * (y2 - y1) < 1:
        return Problem("lies within the first pixel; this format takes pixels, not fractions")
    return None
