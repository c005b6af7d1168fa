"""Video files and cameras, as RGB frames."""

import math
from pathlib import Path
from typing import Self

import cv2
import numpy as np

from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import require_file

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".mts", ".m2ts", ".wmv", ".flv", ".3gp", ".gif"}
)
# For cameras and files that state no rate, or an absurd one.
DEFAULT_FPS = 30.0
# Some containers only estimate their length, so a video counts as cut short once this much is missing.
_MISSING_FRACTION = 0.1


def is_video(path: Path) -> bool:
    return path.suffix.lower() in VIDEO_SUFFIXES


def _ffmpeg_name(path: Path) -> str:
    """Absolute, so that FFmpeg cannot take the start of a file's name for a protocol."""
    name = str(path.absolute())
    try:
        name.encode()
    except UnicodeEncodeError:
        raise InputError(f"{path}: OpenCV cannot open a path that is not UTF-8; rename it") from None
    return name


class VideoReader:
    """Reads a file, or the camera of that number. `length` is the stated number of frames, or 0."""

    def __init__(self, source: Path | int) -> None:
        self.source = source
        if isinstance(source, Path):
            self._capture = cv2.VideoCapture(_ffmpeg_name(require_file(source)), cv2.CAP_FFMPEG)
            failure = f"{source}: not a video that can be read"
        else:
            self._capture = cv2.VideoCapture(source)
            failure = f"camera {source}: cannot be opened; is it connected, and free?"
        if not self._capture.isOpened():
            raise InputError(failure)
        self._capture.set(cv2.CAP_PROP_ORIENTATION_AUTO, 1)
        self._capture.set(cv2.CAP_PROP_BUFFERSIZE, 1)  # a slow reader gets the newest frame, not a backlog
        fps, length = self._capture.get(cv2.CAP_PROP_FPS), self._capture.get(cv2.CAP_PROP_FRAME_COUNT)
        self.fps = fps if 0.01 <= fps <= 1000 else DEFAULT_FPS
        self.length = int(length) if 0 < length < math.inf else 0
        self.frames_read = 0
        self._seconds_read = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._capture.release()

    def read(self) -> np.ndarray | None:
        """The next frame, or None at the end."""
        success, frame = self._capture.read()
        if not success:
            return None
        self.frames_read += 1
        self._seconds_read = self._capture.get(cv2.CAP_PROP_POS_MSEC) / 1000
        return cv2.cvtColor(frame, cv2.COLOR_BGR2RGB)

    def check_complete(self) -> None:
        """Call at the end: OpenCV reports damage in the same way as the last frame."""
        if not isinstance(self.source, Path):
            raise InputError(f"camera {self.source}: stopped after {self.frames_read} frames")
        if self.frames_read == 0:
            raise InputError(f"{self.source}: no frame can be read")
        reached = max(self.frames_read, self._seconds_read * self.fps)  # time covers a variable frame rate
        if self.length - reached > max(2, _MISSING_FRACTION * self.length):
            raise InputError(f"{self.source}: cut short or damaged after {self.frames_read} of {self.length} frames")


def stated_length(path: Path) -> int:
    """The number of frames that a file claims. One that cannot be opened counts as a single failure."""
    try:
        with VideoReader(path) as reader:
            return reader.length
    except InputError:
        return 1


def read_frame(path: Path, number: int) -> np.ndarray:
    """Decodes from the start, because seeking misses the frame in some formats."""
    with VideoReader(path) as reader:
        while (frame := reader.read()) is not None:
            if reader.frames_read > number:
                return frame
    raise InputError(f"{path}: there is no frame {number}")


class VideoWriter:
    """Writes MPEG-4, which every OpenCV wheel can encode."""

    def __init__(self, path: Path, fps: float, size: tuple[int, int]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        height, width = size
        codec = cv2.VideoWriter.fourcc(*"mp4v")
        self._writer = cv2.VideoWriter(_ffmpeg_name(path), cv2.CAP_FFMPEG, codec, fps, (width, height))
        if not self._writer.isOpened():
            raise InputError(f"{path}: cannot write a {width}x{height} video at {fps:g} frames a second here")

    def write(self, frame: np.ndarray) -> None:
        self._writer.write(cv2.cvtColor(frame, cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()
