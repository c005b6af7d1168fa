"""Carries a video's sound over into another file, as AAC."""

from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction

import av
from av.container import InputContainer, OutputContainer

from yolo_cuda.media.ffmpeg.timeline import Timeline
from yolo_cuda.utils.errors import InputError

_RATE = 48_000
_MAX_DRIFT = 0.05  # seconds; timestamps wobble by less, and a real gap is longer


class Soundtrack:
    """Adds the main sound stream of `source`, whose video stream is `video`, to `output` before its first packet."""

    def __init__(
        self, source: InputContainer, video: av.VideoStream, sound: av.AudioStream, output: OutputContainer
    ) -> None:
        self._layout = "mono" if sound.codec_context.layout.nb_channels == 1 else "stereo"
        self._output, self._stream = output, output.add_stream("aac", _RATE, layout=self._layout)
        self._frames = self._resampled(source, sound, Timeline(source, video))
        self._reached = 0.0

    def write_until(self, time: float) -> None:
        """Writes the sound up to this many seconds, or to its end."""
        while self._reached < time and (frame := next(self._frames, None)):
            self._reached = ((frame.pts or 0) + frame.samples) / _RATE
            self._output.mux(self._stream.encode(frame))

    def flush(self) -> None:
        """Writes what the encoder still holds."""
        self._output.mux(self._stream.encode(None))

    def _resampled(self, source: InputContainer, sound: av.AudioStream, timeline: Timeline) -> Iterator[av.AudioFrame]:
        position, form = None, None
        for frame in _decoded(source, sound):
            time = timeline.place(frame.time, frame.samples / frame.sample_rate)
            if position is None or time - position / _RATE > _MAX_DRIFT:
                position = round(time * _RATE)
            elif position / _RATE - time > _MAX_DRIFT:
                continue
            if form != (form := (frame.format.name, frame.layout.name, frame.sample_rate)):
                resampler = av.AudioResampler("fltp", self._layout, _RATE)
            frame.pts = None
            for piece in resampler.resample(frame):
                piece.pts, piece.time_base = position, Fraction(1, _RATE)
                position += piece.samples
                if piece.pts >= 0:
                    yield piece


def _decoded(source: InputContainer, sound: av.AudioStream) -> Iterator[av.AudioFrame]:
    """Damage leaves a gap. Whoever reads the same file's pictures reports it."""
    with suppress(av.FFmpegError, InputError):
        for packet in source.demux(sound):
            with suppress(av.FFmpegError):
                yield from packet.decode()
