"""Reads a camera without lag: frames that nobody asked for in time are dropped."""

import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import count

import av
from av.container import InputContainer

from yolo_cuda.media.ffmpeg.container import DEFAULT_FPS, frame_rate
from yolo_cuda.media.ffmpeg.display import Display
from yolo_cuda.media.ffmpeg.timeline import Timeline
from yolo_cuda.media.frames import VideoFrame
from yolo_cuda.utils.errors import InputError

_PATIENCE = 10  # seconds without a frame


def read_camera(number: int) -> Iterator[VideoFrame]:
    """Yields the newest frame each time. A camera never ends, so an `InputError` says if it does."""
    try:
        container = _open_device(number)
    except av.FFmpegError as error:
        raise InputError(f"camera {number}: cannot be opened ({error.strerror}); is it connected, and free?") from None
    stream = container.streams.video[0]
    display, timeline, duration = Display(stream), Timeline(container, stream), 1 / frame_rate(stream)
    grabber = _Grabber(container)
    grabber.start()
    try:
        for index in count():
            if (frame := grabber.newest()) is None:
                raise InputError(f"camera {number}: stopped after {index} frames")
            yield VideoFrame(display.to_rgb(frame), index, max(0.0, timeline.place(frame.time, duration)), duration)
    finally:
        grabber.stop()


def _open_device(number: int) -> InputContainer:
    if sys.platform == "darwin":
        return av.open(f"{number}:none", "r", "avfoundation", {"framerate": str(DEFAULT_FPS)})
    return av.open(f"/dev/video{number}", "r", "v4l2")


class _Grabber(threading.Thread):
    """Empties the driver's queue as fast as the camera fills it, and closes the device at the end."""

    def __init__(self, container: InputContainer) -> None:
        super().__init__(daemon=True)
        self._container, self._stopping, self._changed = container, threading.Event(), threading.Condition()
        self._frame: av.VideoFrame | None = None
        self._has_ended = False

    def run(self) -> None:
        with self._container, suppress(av.FFmpegError):
            for frame in self._frames():
                with self._changed:
                    self._frame = frame
                    self._changed.notify()
        with self._changed:
            self._has_ended = True
            self._changed.notify()

    def newest(self) -> av.VideoFrame | None:
        """Waits for a frame that has not been handed out yet. None means that no more will come."""
        with self._changed:
            self._changed.wait_for(lambda: self._frame is not None or self._has_ended, _PATIENCE)
            frame, self._frame = self._frame, None
        return frame

    def stop(self) -> None:
        self._stopping.set()
        self.join(1)  # a camera that hangs must not hold up the results

    def _frames(self) -> Iterator[av.VideoFrame]:
        while not self._stopping.is_set():
            try:
                packet = next(self._container.demux(video=0))
            except av.BlockingIOError:  # macOS does not wait for the next frame
                self._stopping.wait(0.002)
                continue
            if not packet.size:
                return
            with suppress(av.InvalidDataError):  # USB cameras garble a frame now and then
                yield from packet.decode()
