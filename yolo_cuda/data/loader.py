"""Feeds training: threads decode photos ahead of the step, and the device does the rest.

A batch is a function of the seed and its number alone, so a resumed run sees what an unbroken one would have seen.
"""

import math
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from threading import Lock
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.data.augment import draw_layout, place_boxes
from yolo_cuda.data.augment_options import Augmentation
from yolo_cuda.data.render import RawBatch, pack, render
from yolo_cuda.data.split import Split
from yolo_cuda.media.photos import read_photo
from yolo_cuda.media.resizing import Letterbox, resize
from yolo_cuda.utils.threads import WORKERS, run_ahead

MAX_OVERSAMPLING = 1.6  # a photo with more pixels a side than this many times the input's is reduced when decoded
_PACKERS, _BATCHES_AHEAD = 2, 3


class BatchOrder(NamedTuple):
    """One batch to make. `seed` settles its augmentation."""

    photos: np.ndarray
    size: tuple[int, int]
    augmentation: Augmentation
    seed: tuple[int, ...]


class Batch(NamedTuple):
    """`[B, 3, H, W]` RGB images in [0, 1], and `[T, 6]` targets as `YoloLoss` takes them."""

    images: Tensor
    targets: Tensor


class Photos:
    """Decodes a split's photos, and keeps the first that fit in `cache_bytes`. With shuffling, evicting is no use."""

    def __init__(self, split: Split, size: tuple[int, int], cache_bytes: int, stretch: bool = False) -> None:
        self._split, self._stretch = split, stretch
        self._largest = [round(MAX_OVERSAMPLING * side) for side in size]
        self._cache: dict[int, np.ndarray] = {}
        self._room, self._lock = cache_bytes, Lock()

    def __getitem__(self, index: int) -> np.ndarray:
        if (photo := self._cache.get(index)) is None:
            photo = self._decode(index)
            with self._lock:
                if photo.nbytes <= self._room and index not in self._cache:
                    self._cache[index], self._room = photo, self._room - photo.nbytes
        return photo

    def _decode(self, index: int) -> np.ndarray:
        path, (width, height) = self._split.photos[index], self._split.sizes[index].tolist()
        fit = Letterbox.fit((height, width), self._largest, stretch=self._stretch)
        size = (min(fit.height, height), min(fit.width, width))
        return resize(read_photo(path, at_least=size), size, antialias=True)


class Loader:
    """`prepare` may run ahead in any thread. `finish` belongs on the thread that trains."""

    def __init__(
        self,
        split: Split,
        size: tuple[int, int],
        device: torch.device,
        threads: int,
        cache_bytes: int,
        stretch: bool = False,
    ) -> None:
        self._photos, self._sizes = Photos(split, size, cache_bytes, stretch), split.sizes
        self._stretch = stretch
        self._boxes, owners = split.training_boxes()
        self._starts = np.searchsorted(owners, np.arange(len(split) + 1))
        self._device, self._decoders = device, ThreadPoolExecutor(threads)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def close(self) -> None:
        self._decoders.shutdown()

    def batches(self, orders: Iterable[BatchOrder]) -> Generator[Batch, None, None]:
        jobs = (partial(self.prepare, order) for order in orders)
        with closing(run_ahead(jobs, _PACKERS, _BATCHES_AHEAD)) as prepared:
            yield from (self.finish(*each) for each in prepared)

    def prepare(self, order: BatchOrder) -> tuple[RawBatch, Tensor]:
        indices, pin = order.photos.tolist(), self._copy_stream is not None
        photos = self._decoders.map(self._photos.__getitem__, indices)
        rng = np.random.default_rng(order.seed)
        layout = draw_layout(self._sizes[indices], order.size, order.augmentation, rng, self._stretch)
        boxes = [self._boxes[self._starts[index] : self._starts[index + 1]] for index in indices]
        targets = torch.from_numpy(place_boxes(layout, boxes))
        # Else pinning memory in this thread would open a context on the first GPU.
        with torch.cuda.device(self._device if pin else -1):
            return pack(list(photos), layout, pin), targets.pin_memory() if pin else targets

    def finish(self, raw: RawBatch, targets: Tensor) -> Batch:
        if self._copy_stream is not None:
            # On a stream of its own, the copy runs while the GPU is still busy with the step before.
            with torch.cuda.stream(self._copy_stream):
                raw, targets = raw.to(self._device), targets.to(self._device, non_blocking=True)
            compute_stream = torch.cuda.current_stream(self._device)
            compute_stream.wait_stream(self._copy_stream)
            for tensor in (*raw, targets):
                tensor.record_stream(compute_stream)
        return Batch(render(raw), targets)


def one_pass(
    split: Split,
    size: tuple[int, int],
    batch_size: int,
    device: torch.device,
    *,
    augmentation: Augmentation | None = None,
    shuffle: bool = False,
    seed: int = 0,
    stretch: bool = False,
) -> Generator[Batch, None, None]:
    """Yields every photo of a split once.

    Args:
        split: The photos and their boxes.
        size: The (H, W) of every image.
        batch_size: Images in each batch. The last batch may have fewer.
        device: Where the batches are made, and stay.
        augmentation: None only fits the photos to `size`.
        shuffle: Whether the photos come in random order.
        seed: Settles the order and the augmentation, so give each epoch another.
        stretch: Fills the images with the photos, rather than letterboxing them.
    """
    photos = np.random.default_rng(seed).permutation(len(split)) if shuffle else np.arange(len(split))
    orders = (
        BatchOrder(photos[number * batch_size :][:batch_size], size, augmentation or Augmentation(), (seed, 1 + number))
        for number in range(math.ceil(len(split) / batch_size))
    )
    with closing(Loader(split, size, device, WORKERS, 0, stretch)) as loader:
        yield from loader.batches(orders)
