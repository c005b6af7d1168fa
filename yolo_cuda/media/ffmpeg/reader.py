"""Decodes a video file to the end, and then says whether it was whole."""

import math
from collections.abc import Iterator
from pathlib import Path

import av
from av.container import InputContainer

from yolo_cuda.media.ffmpeg.container import frame_rate, open_video, played_streams
from yolo_cuda.media.ffmpeg.display import Display
from yolo_cuda.media.ffmpeg.timeline import Timeline, may_reset_clock
from yolo_cuda.media.frames import VideoFrame
from yolo_cuda.utils.errors import InputError, warn_skipped

# Only these are worth decoding several frames at once, which hides a fault in the last few. See `_Decoder.frames`.
_SLOW_CODECS = ("h264", "hevc")
_UNKNOWN_AVI_LENGTH = 2**30  # what FFmpeg states when it writes to a pipe


def read_video(path: Path) -> Iterator[VideoFrame]:
    """Yields every frame that can be decoded. Damage is reported by an `InputError` after the last one."""
    with open_video(path) as (container, stream):
        if (count := len(played_streams(container))) > 1:
            warn_skipped(f"{path}: only the main one of its {count} video tracks is read")
        decoder, display, timeline = _Decoder(container, stream), Display(stream), Timeline(container, stream)
        for number, frame in enumerate(display.upright(decoder.frames())):
            duration = float(frame.duration * frame.time_base) if frame.duration else 1 / frame_rate(stream)
            yield VideoFrame(display.to_rgb(frame), number, max(0.0, timeline.place(frame.time, duration)), duration)
        decoder.check_whole()


class _Decoder:
    """Goes on after a damaged packet, as a player does, and notes what it has met."""

    def __init__(self, container: InputContainer, stream: av.VideoStream) -> None:
        self._container, self._stream = container, stream
        self._works_ahead = stream.codec_context.name in _SLOW_CODECS
        stream.codec_context.thread_type = "AUTO" if self._works_ahead else "SLICE"
        self._first_damage: int | None = None
        self._starts_on_key_frame: bool | None = None
        self._missing_part: InputError | None = None  # of a playlist
        self._count, self._end, self._is_cut = 0, 0.0, False

    def frames(self) -> Iterator[av.VideoFrame]:
        """Ends with a check that the last frames came out: PyAV drops an error that it meets while draining."""
        sent = received = -math.inf  # the latest timestamps
        for packet in self._packets():
            if packet is not None and packet.pts is not None and not packet.is_discard:
                sent = max(sent, packet.pts)
            try:
                frames = self._stream.codec_context.decode(packet)
            except av.FFmpegError:
                self._note_damage()
                continue
            for frame in frames:
                if frame.is_corrupt or frame.decode_error_flags:
                    self._note_damage()
                self._count += 1
                received = max(received, math.inf if frame.pts is None else frame.pts)
                frame.pts, frame.time_base = frame.best_effort_timestamp, self._stream.time_base
                yield frame
        if self._works_ahead and (sent - received) * float(self._stream.time_base) > 1.5 / frame_rate(self._stream):
            self._note_damage()

    def check_whole(self) -> None:
        if self._missing_part:
            raise self._missing_part
        if self._count == 0:
            raise InputError("no frame can be read")
        stated = self._stated_seconds()
        # Headers round their length, and may count the last frame differently.
        if stated - self._end > max(2.5 / frame_rate(self._stream), min(1, stated / 10)):
            raise InputError(f"cut short after {self._count} frames, at {self._end:.1f} of {stated:.1f} s")
        if self._is_cut:
            raise InputError(f"cut short or damaged after {self._count} frames")
        if self._first_damage is not None:
            raise InputError(f"damaged near frame {self._first_damage}; {self._count} frames could be read")

    def _packets(self) -> Iterator[av.Packet | None]:
        """The video's packets, then None to drain the decoder. The other streams tell how far the file reaches."""
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                    self._end = max(self._end, float((timestamp + (packet.duration or 0)) * packet.time_base))
                self._is_cut = packet.is_corrupt and not may_reset_clock(self._container)
                if packet.stream_index == self._stream.index:
                    if self._starts_on_key_frame is None:
                        self._starts_on_key_frame = packet.is_keyframe
                    yield packet
        except av.FFmpegError:
            self._is_cut = True
        except InputError as error:
            self._missing_part = error
        yield None

    def _note_damage(self) -> None:
        # A recording that starts between two key frames begins with packets that cannot be decoded, and is sound.
        if (self._count or self._starts_on_key_frame) and self._first_damage is None:
            self._first_damage = self._count

    def _stated_seconds(self) -> float:
        """The length of the longest stream if the header states it, and 0 if FFmpeg only estimates it."""
        container, stream = self._container, self._stream
        if container.format.name == "avi":  # FFmpeg scales the duration down to what is left of the file
            return float(stream.frames * stream.time_base) if stream.frames < _UNKNOWN_AVI_LENGTH else 0
        is_stated = container.duration_estimation_method == "stream" and not may_reset_clock(container)
        return (container.duration or 0) / av.time_base if is_stated else 0
