"""Drawing boxes and captions on RGB uint8 arrays."""

import colorsys
import math
import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont

from yolo_cuda.media.fonts import class_caption, font_runs

Colour = tuple[int, ...]

_LINE_HEIGHT, _BASELINE = 1.3, 1.0  # in font sizes
_font_lock = threading.Lock()  # FreeType's faces are not safe to share between threads


def draw_boxes(
    photo: np.ndarray,
    boxes: ArrayLike,
    labels: ArrayLike,
    names: Sequence[str],
    scores: ArrayLike | None = None,
    *,
    colours: Sequence[Colour] | None = None,
    captions: Sequence[str] | None = None,
) -> np.ndarray:
    """Draws boxes with their captions. Earlier boxes come first for space.

    Args:
        photo: `[H, W, 3]` RGB uint8.
        boxes: `[n, 4]`: x1, y1, x2, y2 in pixels.
        labels: `[n]` indices into `names`.
        names: The class names. A name that no font can draw gives way to its number.
        scores: `[n]` numbers to show after the names.
        colours: Each box's RGB, in place of its class's.
        captions: Each box's text, in place of its class's name. An empty one is not drawn.

    Returns:
        A copy of the photo with the boxes.
    """
    canvas = np.array(photo, order="C")
    corners = np.asarray(boxes, float).reshape(-1, 4).round().astype(int).tolist()
    classes = np.asarray(labels).astype(int).tolist()
    colours = colours or [class_colour(label) for label in classes]
    captions = captions or [class_caption(names[label], label) for label in classes]
    figures = [""] * len(classes) if scores is None else [f"{score:.2f}" for score in np.asarray(scores)]
    thickness = max(1, round(sum(canvas.shape[:2]) / 700))
    for box, colour in zip(corners[::-1], colours[::-1], strict=True):
        _draw_outline(canvas, box, colour, thickness)
    covered = np.zeros(canvas.shape[:2], bool)
    for (x1, y1, _, _), colour, caption, figure in zip(corners, colours, captions, figures, strict=True):
        if caption:
            # Apart, the name and the score recur so often that nearly all come from the cache.
            words = [render_text(word, max(12, 7 * thickness), colour) for word in (caption, figure) if word]
            _place_caption(canvas, covered, np.hstack(words), x1 - thickness // 2, y1)
    return canvas


def _draw_outline(canvas: np.ndarray, box: Sequence[int], colour: Colour, thickness: int) -> None:
    """Draws the sides of an x1, y1, x2, y2 box in place, centred on its edges. A side on the border stays visible."""
    height, width = canvas.shape[:2]
    x1, y1, x2, y2 = (
        max(0, min(edge - thickness // 2, limit - thickness))
        for edge, limit in zip(box, (width, height) * 2, strict=True)
    )
    for x, y in ((x1, y1), (x2, y2)):
        canvas[y : y + thickness, x1 : x2 + thickness] = colour
        canvas[y1 : y2 + thickness, x : x + thickness] = colour


@lru_cache(maxsize=1024)
def render_text(text: str, size: int, background: Colour) -> np.ndarray:
    """One line of black text with a margin, as a read-only `[H, W, 3]` array. `size` is the font's, in pixels."""
    with _font_lock:
        runs = ((text, None),) if text.isascii() else font_runs(text)
        pieces = [(piece, _load_font(font and font.path, size)) for piece, font in runs]
        x = size / 5
        width = 2 * x + sum(font.getlength(piece) for piece, font in pieces)
        image = Image.new("RGB", (math.ceil(width), math.ceil(_LINE_HEIGHT * size)), background)
        for piece, font in pieces:
            ImageDraw.Draw(image).text((round(x), _BASELINE * size), piece, "black", font, anchor="ls")
            x += font.getlength(piece)
    return np.asarray(image)


@lru_cache(maxsize=64)
def _load_font(path: str | None, size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own font serves for ASCII, which spares most runs the search among the system's."""
    return ImageFont.load_default(size) if path is None else ImageFont.truetype(path, size)


def class_colour(label: int) -> Colour:
    """Bright enough for black text. Golden-ratio steps keep the hues of neighbouring labels far apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.14 + label * 0.618034) % 1, 0.65, 1))


def _place_caption(canvas: np.ndarray, covered: np.ndarray, caption: np.ndarray, left: int, bottom: int) -> None:
    """Above the corner, or just below if a caption is there already. In a crowd it is left out."""
    height, width = caption.shape[:2]
    x, first = max(0, min(left, canvas.shape[1] - width)), max(bottom - height, 0)
    for y in range(first, first + 3 * height, height):
        area = np.s_[y : y + height, x : x + width]
        if not covered[area].any():
            rows, columns = covered[area].shape
            covered[area], canvas[area] = True, caption[:rows, :columns]
            return
