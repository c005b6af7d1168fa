"""Decodes every photo once and compares it with its labels, so that nothing breaks in the middle of a run."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from yolo_cuda.data.records import Problem, Record
from yolo_cuda.media.images import photo_size, read_photo
from yolo_cuda.utils.errors import InputError

_CHUNK = 1024
# For each EXIF orientation that swaps the sides: whether x and y also run backwards in the upright photo.
_REVERSED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


class PhotoFacts(NamedTuple):
    width: int  # upright
    height: int
    orientation: int
    is_plain_jpeg: bool  # upright as stored, and RGB or grey


def inspect_photos(
    paths: list[Path], threads: int, advance: Callable[[int], None]
) -> Iterator[PhotoFacts | InputError]:
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, len(paths), _CHUNK):
            advance(start)
            yield from pool.map(_inspect, paths[start : start + _CHUNK])


def _inspect(path: Path) -> PhotoFacts | InputError:
    try:
        read_photo(path, at_least=(1, 1))
        with Image.open(path) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            is_plain = image.format == "JPEG" and image.mode in ("RGB", "L") and orientation == 1
            size = image.size if is_plain else photo_size(path)[::-1]
        return PhotoFacts(*size, orientation, is_plain)
    except InputError as error:
        return error
    except OSError as error:
        return InputError(f"{str(path)[:500]}: {error.strerror}")


def boxes_in_pixels(record: Record, photo: PhotoFacts, problems: list[Problem]) -> np.ndarray:
    """The record's boxes on the upright photo. Whatever is wrong with them goes to `problems`."""
    boxes, size = record.boxes.copy(), (photo.width, photo.height)
    corners = boxes["xyxy"]
    if record.normalized:
        corners *= size * 2
    elif len(boxes) and record.stated_size not in (None, size):
        if record.stated_size == size[::-1] and photo.orientation in _REVERSED:
            corners[:] = _turned_upright(corners, photo)
            cause = f"its size in {record.source} is that before the EXIF turn, so its boxes are turned with it"
            problems.append(Problem(f"{record.photo}: {cause}", is_error=False))
        else:
            stated = "x".join(f"{side:g}" for side in record.stated_size or ())
            cause = f"the labels are for a photo of {stated}, but {record.photo} is {size[0]}x{size[1]}"
            problems.append(Problem(f"{record.source}: {cause}; correct the size or the photo"))
            return boxes
    for place, (x1, y1, x2, y2) in zip(boxes["place"].tolist(), corners.tolist(), strict=True):
        if fault := _fault(x1, y1, x2, y2, *size):
            box = f"the box from ({x1:.6g}, {y1:.6g}) to ({x2:.6g}, {y2:.6g})"
            problems.append(Problem(f"{record.where(place)}: {box} {fault.message}", fault.is_error))
    return boxes


def _turned_upright(corners: np.ndarray, photo: PhotoFacts) -> np.ndarray:
    points = corners.reshape(-1, 2, 2)[..., ::-1]
    return np.where(_REVERSED[photo.orientation], (photo.width, photo.height) - points[:, ::-1], points).reshape(-1, 4)


def _fault(x1: float, y1: float, x2: float, y2: float, width: int, height: int) -> Problem | None:
    if x2 < x1 or y2 < y1:
        return Problem("has a negative width or height")
    if x2 == x1 or y2 == y1:
        return Problem("has no area, so it is not trained on", is_error=False)
    if x1 >= width or y1 >= height or x2 <= 0 or y2 <= 0:
        return Problem(f"lies outside the {width}x{height} photo")
    if x1 < -width or y1 < -height or x2 > 2 * width or y2 > 2 * height:
        return Problem(f"reaches far outside the {width}x{height} photo")
    if x2 <= 1 and y2 <= 1 and (x2 - x1) * (y2 - y1) < 1:
        return Problem("lies within the first pixel; this format takes pixels, not fractions")
    return None
