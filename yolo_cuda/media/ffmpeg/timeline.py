"""Turns a stream's timestamps into times that start at zero and only rise."""

import av
from av.container import InputContainer
from av.format import Flags

from yolo_cuda.media.ffmpeg.container import start_time

# Larger steps mean that the clock was reset. The limit forwards is that of the ffmpeg program.
_MAX_STEP_BACK, _MAX_STEP_FORWARD = 0.5, 10.0


def may_reset_clock(container: InputContainer) -> bool:
    """Whether the format, as MPEG-TS does, lets recordings be joined end to end with their own timestamps."""
    return bool(container.format.flags & Flags.ts_discont.value)


class Timeline:
    """The clock of one stream of a file, whose video stream is `video`."""

    def __init__(self, container: InputContainer, video: av.VideoStream) -> None:
        self._origin, self._may_jump = start_time(container, video), may_reset_clock(container)
        self._last: float | None = None
        self._expected = 0.0

    def place(self, timestamp: float | None, duration: float) -> float:
        """The time of the next frame, in seconds. One without a timestamp follows on from the last."""
        time = self._expected if timestamp is None else timestamp - self._origin
        if self._last is not None:
            if time < self._last - _MAX_STEP_BACK or (self._may_jump and time > self._expected + _MAX_STEP_FORWARD):
                self._origin, time = self._origin + time - self._expected, self._expected
            elif time <= self._last:
                time = (self._last + self._expected) / 2
        self._last, self._expected = time, time + duration
        return time
