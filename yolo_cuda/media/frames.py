"""The frames of videos, cameras, animations and files of several pages, behind one interface."""

from collections.abc import Generator, Iterator
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, ImageFile

from yolo_cuda.media.photos import UnknownFormatError, check_pixel_count, is_photo, open_photo
from yolo_cuda.media.pixels import JPEG_FORMATS, decode_pixels
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import require_file

# With one of these endings, a file that is no video is an error. Other endings are judged by the content.
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".gif"}
)

_MOTION_JPEG_SUFFIXES = (".mjpeg", ".mjpg")
_START_OF_JPEG, _JOINT_OF_JPEGS = b"\xff\xd8", b"\xff\xd9\xff\xd8"
_SEARCHED_BYTES = 2**23  # three frames of 4K
_PAGED_FORMATS = ("TIFF", "HEIF")
_THUMBNAIL_OR_MASK = 0b101  # in TIFF's NewSubfileType


class VideoFrame(NamedTuple):
    """One picture of several in a file, or from a camera."""

    image: np.ndarray  # [H, W, 3] RGB uint8, as a player shows it
    number: int  # counted from 0
    time: float | None = None  # seconds from the start; pages have none
    duration: float | None = None


def has_frames(path: Path) -> bool:
    """Whether a file is one for `read_frames` rather than `read_photo`, which then name any fault in it."""
    try:
        if is_motion_jpeg(path):
            return True
        if _read_jpeg(path, len(_START_OF_JPEG)):  # most photos are, and their headers are slow to parse
            return False
        with open_photo(path) as (image, _):
            return _has_several_pages(image)
    except UnknownFormatError:
        return not is_photo(path) or _is_video(path)
    except (InputError, OSError):
        return False


def is_readable(path: Path) -> bool:
    """Whether the content is that of a photo or a video, whatever the name."""
    return is_picture(path) or _is_video(path)


def read_frames(source: Path | int) -> Generator[VideoFrame, None, None]:
    """Yields the frames of a file or camera in order.

    Args:
        source: A video, an animation, a file of several pages, or a camera's number.

    Raises:
        InputError: If the source cannot be opened or, after all its good frames, if it is damaged or cut short.
    """
    if isinstance(source, Path) and is_picture(source):
        yield from _read_pages(source)
    elif find_spec("av") is None:
        raise InputError(f"{source}: this is no photo, and videos and cameras need PyAV: pip install av")
    elif isinstance(source, int):
        from yolo_cuda.media.ffmpeg.camera import read_camera

        yield from read_camera(source)
    else:
        from yolo_cuda.media.ffmpeg.reader import read_video

        yield from read_video(source)


def stated_length(path: Path) -> int:
    """The number of frames to expect, for a progress bar. It is 1 where the name or the header promises no more."""
    if path.suffix.lower() not in VIDEO_SUFFIXES:
        return 1
    try:
        from yolo_cuda.media.ffmpeg.container import estimate_frames

        return max(1, estimate_frames(path))
    except (InputError, OSError, ImportError):
        return 1


def is_picture(path: Path) -> bool:
    """Whether the content is a photo's or an animation's, which Pillow reads and which have no sound."""
    try:
        with open_photo(path):
            return not is_motion_jpeg(path)
    except (InputError, OSError):
        return False


def is_motion_jpeg(path: Path) -> bool:
    """Whether this is a bare run of three or more JPEGs. Two may be a photo and its gain map."""
    if is_photo(path):
        return False
    return path.suffix.lower() in _MOTION_JPEG_SUFFIXES or _read_jpeg(path, _SEARCHED_BYTES).count(_JOINT_OF_JPEGS) > 1


def _read_jpeg(path: Path, size: int) -> bytes:
    """The first bytes of a file, or none unless it starts as a JPEG."""
    with require_file(path).open("rb") as file:
        return file.read(size) if file.peek().startswith(_START_OF_JPEG) else b""


def _is_video(path: Path) -> bool:
    try:
        from yolo_cuda.media.ffmpeg.container import open_video

        with open_video(path):
            return True
    except (InputError, OSError, ImportError):
        return False


def _turn_pages(image: ImageFile.ImageFile) -> Iterator[int]:
    """Seeks to each picture that a viewer shows. Those behind a JPEG's first are previews, depth maps and the like."""
    if image.format in JPEG_FORMATS or not getattr(image, "is_animated", False):
        yield 0
        return
    for page in count():
        try:
            image.seek(page)
        except EOFError:
            return
        kind = image.getexif().get(ExifTags.Base.NewSubfileType, 0) if image.format == "TIFF" else 0
        if page == 0 or not kind & _THUMBNAIL_OR_MASK:
            yield page


def _has_several_pages(image: ImageFile.ImageFile) -> bool:
    try:
        return any(page > 0 for page in _turn_pages(image))
    except Exception:  # the first page is sound and the next is not, which reading them all will report
        return True


def _read_pages(path: Path) -> Generator[VideoFrame, None, None]:
    with open_photo(path) as (image, file):
        time = 0.0
        for number, _ in enumerate(_turn_pages(image)):
            check_pixel_count(*image.size)
            pixels = decode_pixels(image, file)
            if image.format in _PAGED_FORMATS:
                yield VideoFrame(pixels, number)
                continue
            milliseconds = image.info.get("duration", 0)
            duration = milliseconds / 1000 if milliseconds > 10 else 0.1  # as browsers slow down such animations
            yield VideoFrame(pixels, number, time, duration)
            time += duration
