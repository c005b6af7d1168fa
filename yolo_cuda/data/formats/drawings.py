"""Recognises the pictures that `detect` drew, which lie beside label files just as a dataset's photos do."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from yolo_cuda.data.formats.folders import spread
from yolo_cuda.data.formats.parsing import first_line
from yolo_cuda.data.formats.tree import by_folder
from yolo_cuda.data.records import Problem, counted, listed, warning
from yolo_cuda.media.drawing import class_colour
from yolo_cuda.media.photos import photo_info, read_photo

_PROBES = 64  # photos, over all folders. Where one is a drawing, its whole folder is looked at.
_COLOUR_TOLERANCE = 40


def find_drawings(labels: dict[Path, Path]) -> set[Path]:
    """The drawings among photos that each have a YOLO label file beside them."""
    folders = by_folder(labels)
    drawings: set[Path] = set()
    for photos in folders.values():
        if any(_is_drawing(photo, labels[photo]) for photo in spread(photos, max(1, _PROBES // len(folders)))):
            found = {photo for photo in photos if _is_drawing(photo, labels[photo])}
            blank = {photo for photo in photos if not first_line(labels[photo])}  # nothing was found, so none drawn
            drawings |= found | blank if len(found | blank) == len(photos) else found
    return drawings


def drawings_left_out(drawings: list[Path]) -> list[Problem]:
    return [
        warning(
            f"{folder}: {counted(len(photos), 'picture')} that yolo-cuda drew, with any labels, left out: "
            + listed([photo.name for photo in photos])
        )
        for folder, photos in by_folder(sorted(drawings)).items()
    ]


def _is_drawing(photo: Path, label: Path) -> bool:
    with suppress(ValueError, OSError):
        info = photo_info(photo)
        return info.is_drawing or _shows_caption(photo, info.height, info.width, first_line(label).split())
    return False


def _shows_caption(photo: Path, height: int, width: int, row: list[str]) -> bool:
    """Version 0.1 left no mark. It wrote black text on the class's colour above the first box's top left corner."""
    label, x, y, box_width, box_height = map(float, row)
    if not (0 <= x <= 1 and 0 <= y <= 1 and label.is_integer()):
        return False
    pixels = read_photo(photo, at_least=(700, 700))
    zoom = pixels.shape[1] / width
    text_scale = zoom * max(0.4, 0.28 * round((height + width) / 700))
    rows, columns = round(28 * text_scale), round(90 * text_scale)
    bottom = max(round(np.clip(y - box_height / 2, 0, 1) * pixels.shape[0]), rows)
    left = max(0, min(round(np.clip(x - box_width / 2, 0, 1) * pixels.shape[1]), pixels.shape[1] - columns))
    caption, colour = pixels[bottom - rows : bottom, left : left + columns].astype(int), class_colour(int(label))
    # Smoothed text is the colour, darkened.
    brightness = caption.sum(axis=2, keepdims=True) / sum(colour)
    is_shade = np.abs(caption - brightness * colour).max(axis=2) < _COLOUR_TOLERANCE
    is_ground = np.abs(caption - colour).max(axis=2) < _COLOUR_TOLERANCE
    return is_shade.mean() > 0.85 and is_ground.mean() > 0.35 and 0.03 < (brightness < 0.5).mean() < 0.4
