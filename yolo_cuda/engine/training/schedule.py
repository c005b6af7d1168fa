"""What each step of a run does: its learning rate, photos, input size and augmentation."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from functools import lru_cache

import numpy as np

from yolo_cuda.data.augment_options import DEFAULT_AUGMENTATION, Augmentation
from yolo_cuda.data.loader import BatchOrder
from yolo_cuda.data.sampler import BatchSampler
from yolo_cuda.engine.training.distributed import ProcessGroup
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.models import Architecture

WARM_UP = 0.1  # of the run
MAX_WARM_UP_STEPS = 2_000
FINAL_LR = 0.01  # of the peak
PLAIN_ENDING = 0.2  # of the run: whole photos at the model's size, as detection will see them
MULTI_SCALE = 1.4  # sides vary by up to this factor either way
_STEPS_PER_SIZE = 10


class Schedule:
    """`photo_sizes` is `[N, 2]`: the width and height of each training photo."""

    def __init__(self, settings: Settings, photo_sizes: np.ndarray, architecture: Architecture) -> None:
        self._settings, self._architecture = settings, architecture
        given = {each.name: getattr(settings, each.name) for each in fields(Augmentation)}
        self._augmentation = replace(DEFAULT_AUGMENTATION, **{k: v for k, v in given.items() if v is not None})
        self.photos_per_step = settings.batch * settings.accumulate
        fills_input = architecture.resize == "stretch" or isinstance(settings.size, tuple)
        shapes = np.broadcast_to(architecture.input_size[::-1], photo_sizes.shape) if fills_input else photo_sizes
        self._sampler = BatchSampler(shapes, architecture.input_size, self.photos_per_step, settings.seed)
        self.steps_per_epoch = len(self._sampler)
        self.steps = self.steps_per_epoch * settings.epochs

    def share_of_peak_lr(self, step: int) -> float:
        warm_up = min(math.ceil(WARM_UP * self.steps), MAX_WARM_UP_STEPS)
        if step < warm_up:
            return (step + 1) / warm_up
        cosine = (1 + math.cos(math.pi * (step - warm_up) / max(self.steps - warm_up, 1))) / 2
        return FINAL_LR + (1 - FINAL_LR) * cosine

    def smallest_size(self) -> tuple[int, int]:
        """No batch has fewer pixels than this (H, W)."""
        size = self._scaled_size(1 / MULTI_SCALE if self._settings.multi_scale else 1)
        return self._sampler.smallest(size, self._architecture.size_step)

    def orders(self, first_step: int, group: ProcessGroup) -> Iterator[BatchOrder]:
        """This process's batches, `accumulate` of them for each step."""
        settings, epoch_of = self._settings, lru_cache(1)(self._sampler.epoch)
        for step in range(first_step, self.steps):
            photos = epoch_of(step // self.steps_per_epoch)[step % self.steps_per_epoch]
            is_plain = step >= (1 - PLAIN_ENDING) * self.steps
            augmentation = replace(self._augmentation, mosaic=0) if is_plain else self._augmentation
            size = self._scaled_size(self._size_factor(step) if settings.multi_scale and not is_plain else 1)
            size = self._sampler.trimmed(photos, size, self._architecture.size_step)
            for part, share in enumerate(photos.reshape(settings.accumulate, group.world_size, -1)[:, group.rank]):
                seed = (settings.seed, step, 1 + part * group.world_size + group.rank)
                yield BatchOrder(share, size, augmentation, seed)

    def _size_factor(self, step: int) -> float:
        rng = np.random.default_rng([self._settings.seed, step // _STEPS_PER_SIZE, 0, 1])
        return MULTI_SCALE ** rng.uniform(-1, 1)

    def _scaled_size(self, factor: float) -> tuple[int, int]:
        unit = self._architecture.size_step
        height, width = (max(1, round(side * factor / unit)) * unit for side in self._architecture.input_size)
        return height, width
