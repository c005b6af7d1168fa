"""Decodes and resizes sources ahead of the network, and groups them into batches."""

from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, islice, repeat, takewhile
from pathlib import Path
from typing import NamedTuple, TypeVar, cast

import numpy as np

from yolo_cuda.engine.detection.sources import Source, is_moving
from yolo_cuda.media.frames import read_frames
from yolo_cuda.media.photos import read_photo
from yolo_cuda.media.resizing import Letterbox, letterbox
from yolo_cuda.utils.errors import InputError, OnError
from yolo_cuda.utils.threads import WORKERS, run_ahead

T = TypeVar("T")


class Frame(NamedTuple):
    """A photo or a video's frame, with its input to the network."""

    resized: np.ndarray
    place: Letterbox
    image: np.ndarray | None
    source: Path | int | None
    number: int | None = None
    time: float | None = None
    duration: float | None = None


class Resizer(NamedTuple):
    """How images become inputs. With a `stride`, each is padded only to the next multiple of it."""

    size: tuple[int, int]
    stretch: bool
    stride: int | None

    def input_size(self, image_size: Sequence[int]) -> tuple[int, int]:
        return Letterbox.fit(image_size, self.size, stretch=self.stretch, stride=self.stride).input_size

    def frame(self, image: np.ndarray, source: Path | int | None) -> Frame:
        return Frame(*letterbox(image, self.size, stretch=self.stretch, stride=self.stride), image, source)


def frame_batches(
    sources: Iterable[Source], resizer: Resizer, batch_size: int, on_error: OnError
) -> Iterator[list[Frame]]:
    """`on_error` gets the error of each source that cannot be read, after the frames that came before it."""
    for moving, group in groupby(sources, is_moving):
        if not moving:
            jobs = (partial(_still, cast(Path | np.ndarray | Exception, source), resizer) for source in group)
            yield from _sound_batches(run_ahead(jobs, WORKERS, max(batch_size, WORKERS)), batch_size, on_error)
            continue
        for source in cast(Iterator[Path | int], group):
            with closing(_moving_frames(source, resizer)) as frames:
                if isinstance(source, int):  # reading ahead or filling a batch would make a camera lag
                    yield from _sound_batches(frames, 1, on_error)
                else:
                    with closing(run_ahead(repeat(partial(next, frames, None)), 1, batch_size)) as ahead:
                        yield from _sound_batches(takewhile(bool, ahead), batch_size, on_error)


def batched(items: Iterator[T], count: int) -> Iterator[list[T]]:
    while batch := list(islice(items, count)):
        yield batch


def _sound_batches(
    outcomes: Iterator[Frame | Exception | None], count: int, on_error: OnError
) -> Iterator[list[Frame]]:
    for is_sound, run in groupby(outcomes, lambda outcome: isinstance(outcome, Frame)):
        if is_sound:
            yield from batched(cast(Iterator[Frame], run), count)
        else:
            for error in run:
                on_error(cast(Exception, error))


def _still(source: Path | np.ndarray | Exception, resizer: Resizer) -> Frame | Exception:
    if isinstance(source, Exception):
        return source
    if isinstance(source, np.ndarray):
        return resizer.frame(source, None)
    try:
        return resizer.frame(read_photo(source), source)
    except (InputError, OSError) as error:
        return error


def _moving_frames(source: Path | int, resizer: Resizer) -> Generator[Frame | Exception, None, None]:
    try:
        with closing(read_frames(source)) as frames:
            for image, number, time, duration in frames:
                yield resizer.frame(image, source)._replace(number=number, time=time, duration=duration)
    except (InputError, OSError) as error:
        yield error
