"""Feeds training: threads decode photos ahead of the step, and the device does the rest.

A batch is a function of the seed and its number alone, so a resumed run sees what an unbroken one would have seen.
"""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from threading import Lock
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from yolo_cuda.data.augment import Augmentation, draw_layout, place_boxes
from yolo_cuda.data.dataset import Split
from yolo_cuda.data.render import RawBatch, pack, render
from yolo_cuda.media.images import Letterbox, read_photo
from yolo_cuda.utils.errors import InputError

MAX_OVERSAMPLING = 1.6  # a photo with more pixels a side than this many times the input's is reduced when decoded


class BatchOrder(NamedTuple):
    """One batch to make. `seed` settles its augmentation."""

    photos: np.ndarray
    size: tuple[int, int]
    augmentation: Augmentation
    seed: tuple[int, ...]


class Batch(NamedTuple):
    images: Tensor  # [B, 3, H, W]
    targets: Tensor  # [T, 6]


@lru_cache(maxsize=2)
def shuffled(count: int, length: int, seed: int, epoch: int) -> np.ndarray:
    """An epoch's photo indices, repeated from the start up to `length` so that every batch is full."""
    return np.resize(np.random.default_rng([seed, epoch]).permutation(count), length)


class Photos:
    """Decodes a split's photos, and keeps the first that fit in `cache_bytes`. With shuffling, evicting is no use."""

    def __init__(self, split: Split, size: tuple[int, int], cache_bytes: int) -> None:
        self._split = split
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
        fit = Letterbox.fit((height, width), self._largest)
        if fit.height < height or fit.width < width:
            photo = read_photo(path, at_least=(fit.height, fit.width))
            return cv2.resize(photo, (fit.width, fit.height), interpolation=cv2.INTER_AREA)
        if not self._split.is_plain_jpeg[index]:
            return read_photo(path)
        # Pillow holds the interpreter lock while it hands pixels over, which would stall the training thread.
        content = np.frombuffer(path.read_bytes(), np.uint8)
        decoded = cv2.imdecode(content, cv2.IMREAD_COLOR | cv2.IMREAD_IGNORE_ORIENTATION) if len(content) else None
        if decoded is None:
            raise InputError(f"{path}: the photo can no longer be decoded; it has changed since the run began")
        return cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB, dst=decoded)


class Loader:
    """`prepare` may run ahead in any thread. `finish` belongs on the thread that trains."""

    def __init__(
        self, split: Split, size: tuple[int, int], device: torch.device, threads: int, cache_bytes: int
    ) -> None:
        self._photos, self._sizes = Photos(split, size, cache_bytes), split.sizes
        self._boxes, owners = split.training_boxes()
        self._starts = np.searchsorted(owners, np.arange(len(split) + 1))
        self._device, self._decoders = device, ThreadPoolExecutor(threads)
        self._copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def close(self) -> None:
        self._decoders.shutdown()

    def prepare(self, order: BatchOrder) -> tuple[RawBatch, Tensor]:
        indices, pin = order.photos.tolist(), self._copy_stream is not None
        if pin:  # or pinning memory in this thread would open a context on the first GPU
            torch.cuda.set_device(self._device)
        photos = self._decoders.map(self._photos.__getitem__, indices)
        layout = draw_layout(self._sizes[indices], order.size, order.augmentation, np.random.default_rng(order.seed))
        boxes = [self._boxes[self._starts[index] : self._starts[index + 1]] for index in indices]
        targets = torch.from_numpy(place_boxes(layout, boxes))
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
