"""Opens local files that hold moving pictures, and nothing else that FFmpeg could open."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import av
from av.container import InputContainer
from av.stream import Disposition

from yolo_cuda.media.frames import is_motion_jpeg
from yolo_cuda.media.photos import check_pixel_count
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import require_file

DEFAULT_FPS = 30  # for cameras and files that state no rate, or an absurd one

_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg draws these as a terminal would
_STILL_FORMATS = ("image2", "ico", "fits", "alias_pix", "brender_pix")  # and every NAME_pipe
_NOT_PLAYED = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
_LOCAL_ONLY = {"protocol_whitelist": "file"}
# A playlist without an end mark is read as it stands. FFmpeg would jump to its end and wait for more.
_PLAYLIST_OPTIONS = _LOCAL_ONLY | {"live_start_index": "0", "m3u8_hold_counters": "2"}


@contextmanager
def open_video(path: Path) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Yields a file and the video stream that a player would show. FFmpeg's errors become an `InputError`."""
    with require_file(path).open("rb") as file:
        is_playlist = file.read(7) == b"#EXTM3U"
    options, io_open = (_PLAYLIST_OPTIONS, _open_playlist_entry) if is_playlist else (_LOCAL_ONLY, None)
    kind = "hls" if is_playlist else "mjpeg" if is_motion_jpeg(path) else None
    try:
        # Absolute, so that FFmpeg cannot take the start of the name for a protocol.
        with av.open(str(path.absolute()), "r", kind, container_options=options, io_open=io_open) as container:
            yield container, _main_stream(container)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except av.FFmpegError as error:
        raise InputError(f"{path}: not a photo or video that can be read ({error.strerror})") from None


def _open_playlist_entry(url: str, *_: object) -> IO[bytes]:
    """FFmpeg itself would pass over a part that it cannot open."""
    if not Path(url).is_absolute():
        raise InputError(f"{url}: only local files are opened")
    return require_file(url).open("rb")


def played_streams(container: InputContainer) -> list[av.VideoStream]:
    """The video streams that are not cover art or thumbnails."""
    return [stream for stream in container.streams.video if not stream.disposition & _NOT_PLAYED]


def _main_stream(container: InputContainer) -> av.VideoStream:
    kind = container.format.name
    if kind in _TEXT_FORMATS:
        raise InputError("this is text, not a photo or video")
    if kind in _STILL_FORMATS or kind.endswith("_pipe"):
        raise InputError("a photo in a format that is not read; save it as JPEG, PNG or TIFF")
    if not (streams := played_streams(container)):
        raise InputError("there is no video in it")
    best = container.streams.best("video")
    stream = next((each for each in streams if best and each.index == best.index), streams[0])
    if stream.codec_context is None:
        raise InputError("FFmpeg has no decoder for its video")
    check_pixel_count(stream.codec_context.width, stream.codec_context.height)
    return stream


def frame_rate(stream: av.VideoStream) -> float:
    """The stream's usual frames a second."""
    rates = (float(rate) for rate in (stream.guessed_rate, stream.average_rate) if rate)
    return next((rate for rate in rates if 0.001 <= rate <= 10_000), DEFAULT_FPS)


def start_time(container: InputContainer, stream: av.VideoStream) -> float:
    """The timestamp that a player shows as 0:00. A sound encoder's lead-in before zero does not count."""
    start = max(0, container.start_time or 0) / av.time_base
    return start if stream.start_time is None else min(start, float(stream.start_time * stream.time_base))


def estimate_frames(path: Path) -> int:
    """The number of frames that the header states or implies, or 0."""
    with open_video(path) as (container, stream):
        return stream.frames or round((container.duration or 0) / av.time_base * frame_rate(stream))
