"""Writes H.264 in MP4, which browsers play, with each frame at its own time."""

import math
from contextlib import ExitStack, closing, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from yolo_cuda.media.ffmpeg.container import open_video
from yolo_cuda.media.ffmpeg.sound import Soundtrack
from yolo_cuda.media.resizing import Letterbox, letterbox
from yolo_cuda.utils.errors import InputError, warn_skipped
from yolo_cuda.utils.files import replacing

_TICKS = 120_000  # in a second: a whole number of them for a frame at each usual rate
_MAX_SIDE = 16_384  # x264's limit
# Without B-frames, packets come out in the order of their times, so each can be given its frame's duration.
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "21", "bf": "0"}
# The file plays at any time, up to the last whole fragment. Closing it makes an ordinary MP4 of it.
_MUXER_OPTIONS = {"movflags": "hybrid_fragmented+delay_moov", "frag_duration": "1000000", "flush_packets": "1"}


class VideoWriter:
    """Writes RGB frames to a file.

    Args:
        path: The file to write.
        size: The frames' (H, W). An odd side gains a pixel, and a frame of another size is letterboxed.
        fps: The usual frames a second.
        sound_from: A video whose sound, if it has any, goes with the frames.
    """

    def __init__(self, path: Path, size: tuple[int, int], fps: float, sound_from: Path | None = None) -> None:
        self._path, self._reformatter = path, VideoReformatter()
        self._size = size if max(size) <= _MAX_SIDE else Letterbox.fit(size, (_MAX_SIDE,) * 2, stride=1).input_size
        self._durations: dict[int, int] = {}
        self._last_tick = -1
        with ExitStack() as stack:
            self._output = stack.enter_context(
                av.open(str(path.absolute()), "w", "mp4", container_options=_MUXER_OPTIONS)
            )
            self._stream = self._add_video_stream(fps)
            self._sound = self._add_sound(sound_from, stack) if sound_from else None
            self._open_files = stack.pop_all()

    def write(self, image: np.ndarray, time: float, duration: float) -> None:
        """Adds `[H, W, 3]` RGB uint8 pixels, to be shown at `time` for `duration` seconds or until the next."""
        if image.shape[:2] != self._size:
            image, _ = letterbox(image, self._size)
        if any(odd := [side % 2 for side in self._size]):
            image = np.pad(image, [(0, odd[0]), (0, odd[1]), (0, 0)], "edge")
        rgb = av.VideoFrame.from_numpy_buffer(np.ascontiguousarray(image), "rgb24")
        frame = self._reformatter.reformat(
            rgb, format="yuv420p", dst_colorspace=Colorspace.ITU601, dst_color_range=ColorRange.MPEG
        )
        self._last_tick = max(round(time * _TICKS), self._last_tick + 1)
        frame.pts, frame.time_base = self._last_tick, Fraction(1, _TICKS)
        self._durations[self._last_tick] = max(1, round(duration * _TICKS))
        self._encode(frame)
        if self._sound:
            self._sound.write_until(time + duration)

    def close(self, is_complete: bool = True) -> None:
        """Finishes the file. If the frames are complete, it gets any sound that goes on after the last of them."""
        with closing(self._open_files):
            self._encode(None)
            if self._sound:
                self._sound.write_until(math.inf if is_complete else 0)
                self._sound.flush()
        with suppress(av.FFmpegError, OSError):  # without room for a copy, the file is whole all the same
            _move_index_to_front(self._path)

    def _add_video_stream(self, fps: float) -> av.VideoStream:
        stream = self._output.add_stream("libx264", Fraction(fps).limit_denominator(1001) or 1, _ENCODER_OPTIONS)
        encoder = stream.codec_context
        encoder.height, encoder.width = (side + side % 2 for side in self._size)
        encoder.pix_fmt, encoder.thread_type = "yuv420p", "FRAME"
        encoder.time_base = stream.time_base = Fraction(1, _TICKS)
        # BT.601's matrix, since readers that ignore these tags assume that one.
        encoder.colorspace, encoder.color_range = Colorspace.ITU601, ColorRange.MPEG
        encoder.color_primaries, encoder.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
        return stream

    def _add_sound(self, path: Path, stack: ExitStack) -> Soundtrack | None:
        try:
            source, video = stack.enter_context(open_video(path))
        except (InputError, OSError):  # it has gone since its frames were opened
            warn_skipped(f"{path}: its sound can no longer be read, and is left out")
            return None
        if isinstance(sound := source.streams.best("audio"), av.AudioStream) and sound.codec_context is not None:
            return Soundtrack(source, video, sound, self._output)
        if source.streams.audio:
            warn_skipped(f"{path}: its sound cannot be decoded, and is left out")
        return None

    def _encode(self, frame: av.VideoFrame | None) -> None:
        for packet in self._stream.encode(frame):
            packet.duration = self._durations.pop(packet.pts or 0)
            self._output.mux(packet)


def _move_index_to_front(path: Path) -> None:
    """Copies the packets into a file that a browser can start to play before it has all of it."""
    with (
        replacing(path) as partial,
        av.open(str(path.absolute()), "r") as source,
        av.open(str(partial.absolute()), "w", "mp4", container_options={"movflags": "faststart"}) as copy,
    ):
        streams = [copy.add_stream_from_template(stream) for stream in source.streams]
        for packet in source.demux():
            if packet.size:
                packet.stream = streams[packet.stream_index]
                copy.mux(packet)
