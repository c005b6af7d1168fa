"""Scaling photos to a network's input, and moving boxes between the two."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch

GREY = 128  # 0.5 in eight bits


def resize(photo: np.ndarray, size: Sequence[int], antialias: bool = False) -> np.ndarray:
    """Scales bilinearly, within one level of OpenCV's `INTER_LINEAR`.

    Args:
        photo: `[H, W, C]` uint8.
        size: The new (H, W).
        antialias: Averages over all pixels when shrinking, rather than over the nearest four.

    Returns:
        The scaled photo, which is `photo` itself if it has that size already.
    """
    if photo.shape[:2] == tuple(size):
        return photo
    if photo.strides[2] < 0:  # a flipped view of BGR: copying it is far cheaper once it is small
        scaled = resize(photo[..., ::-1], size, antialias)
        return np.dstack(list(np.moveaxis(scaled, 2, 0)[::-1]))
    batch = torch.from_numpy(np.require(photo, requirements=["C", "W"]))[None].permute(0, 3, 1, 2)
    scale = partial(torch.nn.functional.interpolate, size=tuple(size), mode="bilinear", antialias=antialias)
    # uint8 is rounded after each axis and float only once, at five times the cost: affordable for a small photo.
    is_enlarged = size[0] > photo.shape[0] or size[1] > photo.shape[1]
    batch = scale(batch.float()).round_().byte() if is_enlarged else scale(batch)
    return batch[0].permute(1, 2, 0).contiguous().numpy()


class Letterbox(NamedTuple):
    """Where a photo lies in the network's input: scaled to `height` x `width`, with its corner at `left`, `top`."""

    photo_height: int
    photo_width: int
    height: int
    width: int
    top: int
    left: int
    input_size: tuple[int, int]  # (H, W), with the padding

    @classmethod
    def fit(
        cls, photo: Sequence[int], size: Sequence[int], *, stretch: bool = False, stride: int | None = None
    ) -> Self:
        """The largest centred placement of a photo in an input.

        Args:
            photo: The photo's (H, W).
            size: The input's (H, W).
            stretch: Fills the input, whatever that does to the photo's proportions.
            stride: Shrinks the input to the smallest multiples of this that hold the scaled photo.
        """
        scale = min(size[0] / photo[0], size[1] / photo[1])
        height, width = size if stretch else (max(1, round(side * scale)) for side in photo[:2])
        if stride is not None:
            size = [
                min(limit, stride * math.ceil(side / stride)) for side, limit in zip((height, width), size, strict=True)
            ]
        top, left = (size[0] - height) // 2, (size[1] - width) // 2
        return cls(photo[0], photo[1], height, width, top, left, (size[0], size[1]))

    def _scale_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        scale = [self.width / self.photo_width, self.height / self.photo_height]
        return np.array(scale * 2, np.float32), np.array([self.left, self.top] * 2, np.float32)

    def to_input(self, boxes: np.ndarray) -> np.ndarray:
        """Moves `[n, 4]` xyxy boxes from the photo's pixels to the input's."""
        scale, offset = self._scale_and_offset()
        return boxes * scale + offset

    def to_photo(self, boxes: np.ndarray) -> np.ndarray:
        """Moves `[n, 4]` xyxy boxes from the input's pixels to the photo's, and clips them to it."""
        scale, offset = self._scale_and_offset()
        return ((boxes - offset) / scale).clip(0, np.array([self.photo_width, self.photo_height] * 2, np.float32))


def letterbox(
    photo: np.ndarray, size: Sequence[int], *, stretch: bool = False, stride: int | None = None
) -> tuple[np.ndarray, Letterbox]:
    """Scales a photo to fit a network's input, and centres it on grey.

    Args:
        photo: `[H, W, 3]` uint8.
        size: The input's (H, W).
        stretch: As for `Letterbox.fit`.
        stride: As for `Letterbox.fit`.

    Returns:
        A new `[H, W, 3]` uint8 array, and where the photo lies in it.
    """
    place = Letterbox.fit(photo.shape, size, stretch=stretch, stride=stride)
    image = np.full((*place.input_size, 3), GREY, np.uint8)
    scaled = resize(photo, (place.height, place.width))
    image[place.top : place.top + place.height, place.left : place.left + place.width] = scaled
    return image, place
