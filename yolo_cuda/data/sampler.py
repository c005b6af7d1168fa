"""Which photos share a batch, and how much of the input they need."""

import math

import numpy as np

from yolo_cuda.data.augment import filled_share

_OBLONG = 1.2  # a photo is wide or tall if its proportions differ from the input's by this factor


class BatchSampler:
    """Deals photos into full batches, wide ones with wide and tall with tall, so that a batch needs little grey.

    Args:
        photo_sizes: `[N, 2]` of width and height.
        size: The input's (H, W).
        batch_size: Photos in each batch.
        seed: Settles every epoch's order.
    """

    def __init__(self, photo_sizes: np.ndarray, size: tuple[int, int], batch_size: int, seed: int) -> None:
        self._batch_size, self._seed = batch_size, seed
        self._shares = filled_share(photo_sizes, size)
        self._groups = np.digitize(self._shares[:, 0] / self._shares[:, 1], [1 / _OBLONG, _OBLONG])
        # One shape for each group, not for each batch: cuDNN searches for its algorithms anew at every shape.
        for group in np.unique(self._groups):
            self._shares[self._groups == group] = self._shares[self._groups == group].max(axis=0)

    def __len__(self) -> int:
        return math.ceil(len(self._groups) / self._batch_size)

    def epoch(self, number: int) -> np.ndarray:
        """`[batches, batch_size]` indices of all photos. Some come twice, so that every batch is full."""
        rng = np.random.default_rng([self._seed, number])
        photos = np.resize(rng.permutation(len(self._groups)), len(self) * self._batch_size)
        return rng.permutation(photos[self._groups[photos].argsort(kind="stable")].reshape(len(self), -1))

    def trimmed(self, photos: np.ndarray, size: tuple[int, int], stride: int) -> tuple[int, int]:
        """An input of `size` (H, W), less the whole strides that would be grey in all of these photos."""
        filled = (self._shares[photos].max(axis=0)[::-1] * size).round().clip(1)
        height, width = (stride * math.ceil(side / stride) for side in filled)
        return height, width

    def smallest(self, size: tuple[int, int], stride: int) -> tuple[int, int]:
        """The `trimmed` input with the fewest pixels."""
        one_of_each = np.unique(self._groups, return_index=True)[1]
        return min((self.trimmed(photo[None], size, stride) for photo in one_of_each), key=math.prod)
