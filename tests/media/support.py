import resource
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

from yolo_cuda import InputError

# Red, green, blue and black quarters, 64 x 96 when upright and stored on its side.
HEIC = Path(__file__).parent / "files" / "quarters.heic"


@contextmanager
def files_limited_to(size):
    """A full disk, as far as this process can tell."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def greys(count, size=(32, 48)):
    """Frames that tell their number by their brightness."""
    return [np.full((*size, 3), 10 * number % 250, np.uint8) for number in range(count)]


def write_clip(path, frames, codec="libx264", rate=10, times=None, sound=0, prepare=None, **encoder):
    """RGB frames at `times`, with `sound` seconds of a tone. `encoder` sets attributes; `prepare` gets the stream."""
    av = pytest.importorskip("av")
    with av.open(str(path), "w") as file:
        stream = file.add_stream(codec, rate)
        tick = Fraction(1, 1000) if times else 1 / Fraction(rate)
        settings = {"pix_fmt": "yuvj420p" if codec == "mjpeg" else "yuv420p", "time_base": tick, "thread_count": 1}
        settings["height"], settings["width"] = frames[0].shape[:2]
        for name, value in (settings | encoder).items():
            setattr(stream.codec_context, name, value)
        if prepare:
            prepare(stream)
        track = sound and file.add_stream("aac" if path.suffix == ".mp4" else "mp2", 32000, layout="mono")
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts, frame.time_base = round(times[number] * 1000) if times else number, tick
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if track:
            samples = np.sin(np.arange(round(sound * 32000), dtype=np.float32) / 10)[None] / 2
            tone = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            tone.sample_rate, tone.pts = 32000, 0
            file.mux(track.encode(tone) + track.encode())
    return path


def read_until_error(frames):
    """The frames of a generator, and the message of the error that ends it."""
    read = []
    with pytest.raises(InputError) as error:
        for frame in frames:
            read.append(frame)
    return read, str(error.value)
