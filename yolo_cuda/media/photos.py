"""Reading and writing photos as upright RGB uint8 arrays."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from yolo_cuda.media.pixels import BROKEN_EXIF, JPEG_FORMATS, decode_pixels, has_eight_bits, orientation_of
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, require_file

# These formats have room for the EXIF tag that marks a drawing.
MARKABLE_SUFFIXES = frozenset({".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".tif", ".tiff", ".webp", ".avif"})
WRITABLE_SUFFIXES = MARKABLE_SUFFIXES | {".bmp", ".ppm", ".pgm"}
PHOTO_SUFFIXES = WRITABLE_SUFFIXES | {".heic", ".heif", ".hif"}
MAX_PIXELS = 160_000_000
DRAWING_MARK = "yolo-cuda drawing"

# Only plain raster formats: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "PPM", "GIF", "TIFF", "WEBP", "AVIF")
_COMMON_FORMATS, _COMMON_SUFFIXES = (*JPEG_FORMATS, "PNG", "BMP"), (".jpg", ".jpeg", ".png", ".bmp")
# Most of these are TIFF inside, where Pillow would find only a thumbnail.
_RAW_SUFFIXES = frozenset({".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".rw2", ".srw"})
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")


class UnknownFormatError(InputError):
    """The file is no photo at all, as opposed to a damaged one."""


class PhotoInfo(NamedTuple):
    """What is known of a photo without its pixels."""

    height: int  # upright
    width: int
    orientation: int  # EXIF's, from 1 to 8
    is_drawing: bool  # whether `write_photo` marked it as a picture with boxes drawn in


def is_photo(path: Path) -> bool:
    """Whether the name ends as a photo's does."""
    return path.suffix.lower() in PHOTO_SUFFIXES


@contextmanager
def open_photo(path: PathLike, content: bytes | None = None) -> Iterator[tuple[ImageFile.ImageFile, IO[bytes]]]:
    """Yields the undecoded image and its file. Whatever goes wrong with them becomes an `InputError`."""
    if Path(path).suffix.lower() in _RAW_SUFFIXES:
        raise InputError(f"{path}: a camera's raw file is not read; export it as JPEG or TIFF")
    with require_file(path).open("rb") if content is None else io.BytesIO(content) as file:
        try:
            with _identify(file) as image:
                check_pixel_count(*image.size)
                yield image, file
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        except Image.DecompressionBombError:
            raise InputError(f"{path}: the photo is above the limit of {MAX_PIXELS:,} pixels") from None
        except UnidentifiedImageError:
            raise UnknownFormatError(f"{path}: not a photo in a known format ({', '.join(_FORMATS)}, HEIC)") from None
        except Exception as error:  # Pillow's decoders report damage with nearly every exception type
            raise InputError(f"{path}: damaged photo ({' '.join(str(error).split())[:200]})") from None


def check_pixel_count(width: int, height: int) -> None:
    """Refuses a picture that is too large to decode."""
    if width * height > MAX_PIXELS:
        raise InputError(f"{width}x{height} is above the limit of {MAX_PIXELS:,} pixels")


def _identify(file: IO[bytes]) -> ImageFile.ImageFile:
    header = file.read(64)
    file.seek(0)
    brands = header[8 : int.from_bytes(header[:4])] if header[4:8] == b"ftyp" else b""
    if not any(brand in brands for brand in _HEIC_BRANDS):
        return Image.open(file, formats=_FORMATS)
    try:
        from pi_heif import HeifImageFile  # not registered with Pillow, which would change the user's program
    except ImportError:
        raise InputError("reading HEIC needs pi-heif: pip install pi-heif") from None
    return HeifImageFile(file)


def _is_sideways(image: Image.Image) -> bool:
    """Whether `image.size` has the upright sides swapped. Pillow's TIFF reader has swapped them already."""
    return image.format != "TIFF" and orientation_of(image) >= 5


def _draft(image: Image.Image, at_least: tuple[int, int]) -> None:
    if image.format in JPEG_FORMATS:  # HEIC's draft is a thumbnail, which proves nothing about the photo
        image.draft(None, at_least if _is_sideways(image) else at_least[::-1])


def photo_info(path: PathLike, decode: bool = False, content: bytes | None = None) -> PhotoInfo:
    """Reads a photo's size and tags.

    Args:
        path: The photo.
        decode: Also proves, as cheaply as the format allows, that `read_photo` can read it.
        content: The file's bytes, if they have been read already.

    Returns:
        The upright size, the EXIF orientation, and whether this is one of our drawings.
    """
    with open_photo(path, content) as (image, file):
        height, width = image.size if _is_sideways(image) else image.size[::-1]
        info = PhotoInfo(height, width, orientation_of(image), _is_marked(image))
        if decode:
            _draft(image, (1, 1))
            decode_pixels(image, file)
        return info


def is_drawing(path: PathLike) -> bool:
    """Whether `write_photo` marked this photo as a picture with boxes drawn in. It reads only the header."""
    with open_photo(path) as (image, _):
        return _is_marked(image)


def opens_everywhere(path: Path) -> bool:
    """Whether labelling tools show this photo as `read_photo` does: eight bits, in a format that they all know."""
    with open_photo(path) as (image, _):
        return path.suffix.lower() in _COMMON_SUFFIXES and image.format in _COMMON_FORMATS and has_eight_bits(image)


def _is_marked(image: Image.Image) -> bool:
    with suppress(*BROKEN_EXIF):
        # PNG's own `getexif` decodes the pixels, to look for tags behind them. Ours come first.
        return Image.Image.getexif(image).get(ExifTags.Base.Software) == DRAWING_MARK
    return False


def photo_size(path: PathLike) -> tuple[int, int]:
    """The upright (H, W) of a photo. For a JPEG this reads only the header."""
    return photo_info(path)[:2]


def read_photo(path: PathLike, at_least: tuple[int, int] | None = None) -> np.ndarray:
    """Reads a photo, turned as its EXIF tag says.

    Args:
        path: The photo. Its content decides the format, not its name.
        at_least: An (H, W). A large JPEG is then decoded faster at 1/2, 1/4 or 1/8 size, but no smaller than this.

    Returns:
        `[H, W, 3]` RGB uint8.
    """
    with open_photo(path) as (image, file):
        if at_least is not None:
            _draft(image, at_least)
        return decode_pixels(image, file)


def write_photo(path: PathLike, photo: np.ndarray, is_drawing: bool = False) -> None:
    """Writes a photo, and creates its folder.

    Args:
        path: Its ending names the format.
        photo: `[H, W, 3]` RGB uint8.
        is_drawing: Marks the file, so that it is never taken for a dataset's photo. BMP and PPM cannot be marked.
    """
    path = Path(path)
    if (suffix := path.suffix.lower()) not in WRITABLE_SUFFIXES:
        raise InputError(f"{path}: a photo's name must end in one of {', '.join(sorted(WRITABLE_SUFFIXES))}")
    options: dict[str, object] = {} if suffix in (".tif", ".tiff") else {"quality": 90, "compress_level": 1}
    if is_drawing:
        exif = Image.Exif()
        exif[ExifTags.Base.Software] = DRAWING_MARK
        options["exif"] = exif.tobytes()
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w+b") as file:
        Image.fromarray(photo).save(file, None, **options)
        # Pillow overlooks a last write that a full disk cut short. One more byte brings the error out.
        end = file.seek(0, os.SEEK_END)
        file.write(b"\0")
        file.truncate(end)
