"""Photos as upright RGB uint8 arrays: reading, writing, letterboxing and drawing boxes."""

import colorsys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, require_file

PHOTO_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm"}
)
MAX_PIXELS = 160_000_000
GREY = 128  # 0.5 in eight bits

# Only plain raster formats: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
_QUARTER_TURNS = (5, 6, 7, 8)


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


@contextmanager
def _opened(path: PathLike) -> Iterator[Image.Image]:
    too_large = f"above the limit of {MAX_PIXELS:,} pixels"
    with require_file(path).open("rb") as file:
        try:
            with Image.open(file, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise InputError(f"{image.width}x{image.height} is {too_large}")
                yield image
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except Image.DecompressionBombError:
            raise InputError(f"{path}: the photo is {too_large}") from None
        except UnidentifiedImageError:
            raise InputError(f"{path}: not a photo in a known format ({', '.join(_FORMATS)})") from None
        except Exception as error:  # Pillow's decoders report damage with nearly every exception type
            raise InputError(f"{path}: damaged photo ({' '.join(str(error).split())[:200]})") from None


def _is_sideways(image: Image.Image) -> bool:
    """Whether `image.size` has the upright sides swapped. Pillow's TIFF reader has swapped them already."""
    return image.format != "TIFF" and image.getexif().get(ExifTags.Base.Orientation) in _QUARTER_TURNS


def photo_size(path: PathLike) -> tuple[int, int]:
    """The upright (H, W) of a photo. For a JPEG this reads only the header."""
    with _opened(path) as image:
        return image.size if _is_sideways(image) else image.size[::-1]


def read_photo(path: PathLike, at_least: tuple[int, int] | None = None) -> np.ndarray:
    """A photo as `[H, W, 3]` RGB uint8, turned as its EXIF tag says. The array may be read-only.

    With `at_least` = (H, W), a large JPEG is decoded faster at 1/2, 1/4 or 1/8 size, but no smaller than that.
    """
    with _opened(path) as image:
        if at_least is not None:
            image.draft(None, at_least if _is_sideways(image) else at_least[::-1])
        return pil_to_rgb(image)


def pil_to_rgb(image: Image.Image) -> np.ndarray:
    """Turns an image upright, drops alpha, and brings 16 bits down to 8."""
    image.load()
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these at 255
        grey = np.asarray(image)
        if image.mode == "F" or grey.min() < 0 or grey.max() > 65535:
            raise InputError("the pixels are 32-bit values with no fixed range; save the photo with 8 or 16 bits")
        return cv2.cvtColor((grey >> 8).astype(np.uint8), cv2.COLOR_GRAY2RGB)
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, a palette with transparency raises a warning
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def write_photo(path: PathLike, photo: np.ndarray) -> None:
    """Writes RGB uint8 in the format that the file's ending names."""
    path = Path(path)
    if not is_photo(path):
        raise InputError(f"{path}: a photo's name must end in one of {', '.join(sorted(PHOTO_SUFFIXES))}")
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {} if path.suffix.lower() in (".tif", ".tiff") else {"quality": 90, "compress_level": 1}
    Image.fromarray(photo).save(path, None, **options)


class Letterbox(NamedTuple):
    """Where a photo lies in the network's input: scaled to `height` x `width`, with its corner at `left`, `top`."""

    photo_height: int
    photo_width: int
    height: int
    width: int
    top: int
    left: int

    @classmethod
    def fit(cls, photo: Sequence[int], size: Sequence[int]) -> Self:
        """The largest centred placement of a photo of (H, W) in an input of (H, W)."""
        scale = min(size[0] / photo[0], size[1] / photo[1])
        height, width = max(1, round(photo[0] * scale)), max(1, round(photo[1] * scale))
        return cls(photo[0], photo[1], height, width, (size[0] - height) // 2, (size[1] - width) // 2)

    def _scale_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        scale = [self.width / self.photo_width, self.height / self.photo_height]
        return np.array(scale * 2, np.float32), np.array([self.left, self.top] * 2, np.float32)

    def to_input(self, boxes: np.ndarray) -> np.ndarray:
        """Moves `[n, 4]` xyxy boxes from the photo's pixels to the input's."""
        scale, offset = self._scale_and_offset()
        return boxes * scale + offset

    def to_photo(self, boxes: np.ndarray) -> np.ndarray:
        """Moves `[n, 4]` xyxy boxes from the input's pixels to the photo's, and clips them to it."""
        scale, offset = self._scale_and_offset()
        return ((boxes - offset) / scale).clip(0, np.array([self.photo_width, self.photo_height] * 2, np.float32))


def letterbox(photo: np.ndarray, size: Sequence[int]) -> tuple[np.ndarray, Letterbox]:
    """The photo scaled bilinearly to fit (H, W) and centred on grey, and where it lies."""
    place = Letterbox.fit(photo.shape, size)
    scaled = cv2.resize(photo, (place.width, place.height), interpolation=cv2.INTER_LINEAR)
    bottom, right = size[0] - place.height - place.top, size[1] - place.width - place.left
    return cv2.copyMakeBorder(
        scaled, place.top, bottom, place.left, right, cv2.BORDER_CONSTANT, value=(GREY,) * 3
    ), place


def draw_boxes(
    photo: np.ndarray, boxes: ArrayLike, labels: ArrayLike, names: Sequence[str], scores: ArrayLike | None = None
) -> np.ndarray:
    """A copy of the photo with xyxy boxes and their captions. Earlier boxes come first for space."""
    canvas = np.array(photo, order="C")
    corners = np.asarray(boxes, float).reshape(-1, 4).round().astype(int).tolist()
    classes = np.asarray(labels).astype(int).tolist()
    captions = ["".join(filter(str.isprintable, names[label]))[:60] for label in classes]
    if scores is not None:
        captions = [f"{name} {score:.2f}" for name, score in zip(captions, np.asarray(scores), strict=True)]
    thickness = max(1, round(sum(canvas.shape[:2]) / 700))
    colours = [_class_colour(label) for label in classes]
    for (x1, y1, x2, y2), colour in zip(corners[::-1], colours[::-1], strict=True):
        cv2.rectangle(canvas, (x1, y1), (x2, y2), colour, thickness)
    covered = np.zeros(canvas.shape[:2], bool)
    for (x1, y1, _, _), colour, caption in zip(corners, colours, captions, strict=True):
        _draw_caption(canvas, covered, caption, (x1, y1), colour, thickness)
    return canvas


def _class_colour(label: int) -> tuple[int, ...]:
    """Bright enough for black text. Golden-ratio steps keep the hues of neighbouring labels far apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb((0.14 + label * 0.618034) % 1, 0.65, 1))


def _draw_caption(
    canvas: np.ndarray, covered: np.ndarray, text: str, corner: tuple[int, int], colour: tuple[int, ...], thickness: int
) -> None:
    """Above the corner, or just below if a caption is there already. In a crowd it is left out."""
    font, scale, weight = cv2.FONT_HERSHEY_SIMPLEX, max(0.4, 0.28 * thickness), max(1, thickness // 2)
    (width, height), descent = cv2.getTextSize(text, font, scale, weight)
    width, height = width + 2 * thickness, height + descent + thickness
    x, first = max(0, min(corner[0], canvas.shape[1] - width)), max(corner[1], height)
    for y in range(first, first + 3 * height, height):
        area = np.s_[y - height : y, x : x + width]
        if not covered[area].any():
            covered[area], canvas[area] = True, colour
            cv2.putText(canvas, text, (x + thickness, y - descent), font, scale, (0, 0, 0), weight, cv2.LINE_AA)
            return
