"""Decodes and letterboxes sources ahead of the network, and groups them into batches."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby, islice, repeat, takewhile
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from yolo_cuda.engine.detection.sources import Source
from yolo_cuda.media.images import Letterbox, letterbox, read_photo
from yolo_cuda.media.video import VideoReader, is_video
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.threads import WORKERS, run_ahead

OnError = Callable[[Exception], None]


class Frame(NamedTuple):
    image: np.ndarray
    letterboxed: np.ndarray
    place: Letterbox
    source: Path | int | None
    number: int | None = None
    fps: float | None = None


def frame_batches(
    sources: Iterable[Source], size: tuple[int, int], batch_size: int, on_error: OnError
) -> Iterator[list[Frame]]:
    """`on_error` gets the error of each source that cannot be read."""
    for moving, group in groupby(sources, is_moving):
        if not moving:
            yield from _batched(_stills(group, size, batch_size, on_error), batch_size)
            continue
        for source in cast(Iterator[Path | int], group):
            count = batch_size if isinstance(source, Path) else 1  # waiting to fill a batch would make a camera lag
            try:
                with VideoReader(source) as reader:
                    jobs = repeat(partial(_next_frame, reader, size))
                    with closing(run_ahead(jobs, workers=1, depth=count)) as frames:
                        yield from _batched(cast(Iterator[Frame], takewhile(bool, frames)), count)
                    reader.check_complete()
            except InputError as error:
                on_error(error)


def is_moving(source: Source) -> bool:
    return isinstance(source, int) or (isinstance(source, Path) and is_video(source))


def _batched(frames: Iterator[Frame], count: int) -> Iterator[list[Frame]]:
    while batch := list(islice(frames, count)):
        yield batch


def _stills(sources: Iterable[Source], size: tuple[int, int], batch_size: int, on_error: OnError) -> Iterator[Frame]:
    jobs = (partial(_still, cast(Path | np.ndarray, source), size) for source in sources)
    for outcome in run_ahead(jobs, WORKERS, depth=max(batch_size, WORKERS)):
        if isinstance(outcome, Frame):
            yield outcome
        else:
            on_error(outcome)


def _still(source: Path | np.ndarray, size: tuple[int, int]) -> Frame | Exception:
    if isinstance(source, np.ndarray):
        return Frame(source, *letterbox(source, size), None)
    try:
        image = read_photo(source)
    except (InputError, OSError) as error:
        return error
    return Frame(image, *letterbox(image, size), source)


def _next_frame(reader: VideoReader, size: tuple[int, int]) -> Frame | None:
    if (image := reader.read()) is None:
        return None
    return Frame(image, *letterbox(image, size), reader.source, reader.frames_read - 1, reader.fps)
