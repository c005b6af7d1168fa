"""What each step of a run does: its learning rate, photos, input size and augmentation."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np

from yolo_cuda.data.augment import Augmentation
from yolo_cuda.data.loader import BatchOrder
from yolo_cuda.data.sampler import BatchSampler
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.engine.training.team import Team
from yolo_cuda.models import Architecture

WARM_UP = 0.1  # of the run
MAX_WARM_UP_STEPS = 2_000
FINAL_LR = 0.01  # of the peak
PLAIN_ENDING = 0.3  # of the run: whole photos at the model's size, as detection will see them
# Distortion guards against learning photos by heart. From random weights that takes long, so shorter runs fade it out.
EPOCHS_TO_MEMORISE = 150
_DISTORTIONS = ("scale", "aspect", "mosaic", "hue", "saturation", "value")
MULTI_SCALE = 1.4  # sides vary by up to this factor either way
_STEPS_PER_SIZE = 10


def default_lr(steps: int, fine_tuning: bool) -> float:
    """A short run needs long strides to get anywhere. A long one ends lower with the smaller noise of short ones."""
    from_scratch = min(max(3e-3 * (400 / steps) ** 0.25, 5e-4), 3e-3)
    return from_scratch / 3 if fine_tuning else from_scratch


class Schedule:
    def __init__(self, settings: Settings, photos: int, architecture: Architecture) -> None:
        self._settings, self._photos, self._architecture = settings, photos, architecture
        self._augmentation = Augmentation(**{each.name: getattr(settings, each.name) for each in fields(Augmentation)})
        self.photos_per_step = settings.batch * settings.accumulate
        self.steps_per_epoch = math.ceil(photos / self.photos_per_step)
        self.steps = self.steps_per_epoch * settings.epochs
        self._peak_lr = settings.lr or default_lr(self.steps, fine_tuning=settings.weights is not None)

    def learning_rate(self, step: int) -> float:
        warm_up = min(math.ceil(WARM_UP * self.steps), MAX_WARM_UP_STEPS)
        if step < warm_up:
            return self._peak_lr * (step + 1) / warm_up
        cosine = (1 + math.cos(math.pi * (step - warm_up) / max(self.steps - warm_up, 1))) / 2
        return self._peak_lr * (FINAL_LR + (1 - FINAL_LR) * cosine)

    def orders(self, first_step: int, team: Team) -> Iterator[BatchOrder]:
        """This process's batches, `accumulate` of them for each step."""
        seed = self._settings.seed
        for step in range(first_step, self.steps):
            epoch, within = divmod(step, self.steps_per_epoch)
            photos = BatchSampler(np.ones((self._photos, 2)), (1, 1), self.photos_per_step, seed).epoch(epoch)
            shares = photos.reshape(self.steps_per_epoch, self._settings.accumulate, team.size, -1)[
                within, :, team.rank
            ]
            way_to_ending = min(step / ((1 - PLAIN_ENDING) * self.steps), 1)
            augmentation = self._faded_augmentation(way_to_ending)
            varies = self._settings.multi_scale and way_to_ending < 1
            size = self._varied_size(step) if varies else self._architecture.input_size
            for part, share in enumerate(shares):
                yield BatchOrder(share, size, augmentation, (seed, step, 1 + part * team.size + team.rank))

    def _faded_augmentation(self, way_to_ending: float) -> Augmentation:
        fading = 0 if self._settings.weights else max(1 - self._settings.epochs / EPOCHS_TO_MEMORISE, 0)
        strength = 1 - way_to_ending * fading
        limits = {name: strength * getattr(self._augmentation, name) for name in _DISTORTIONS}
        return replace(self._augmentation, **limits | ({"mosaic": 0} if way_to_ending == 1 else {}))

    def _varied_size(self, step: int) -> tuple[int, int]:
        rng = np.random.default_rng([self._settings.seed, step // _STEPS_PER_SIZE, 0, 1])
        factor, unit = MULTI_SCALE ** rng.uniform(-1, 1), self._architecture.size_step
        height, width = (max(1, round(side * factor / unit)) * unit for side in self._architecture.input_size)
        return height, width
