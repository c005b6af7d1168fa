"""Where each photo and box lands in an augmented batch. Only small tables are made here; `render` moves the pixels.

Every output image is four tiles that meet at one point, and every tile shows one photo of the same batch, scaled,
flipped and shifted. A mosaic therefore decodes nothing extra. A plain image has that point in its far corner.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from yolo_cuda.data.augment_options import Augmentation

TILES = 4  # top left, top right, bottom left, bottom right
MIN_SIDE = 1.0  # input pixels
# A cut box is kept if this share of each side is in view. People rarely label slivers, so learning them brings false
# alarms at the edges. But much less of a large object is still plain to see, and must not be taught as background.
MIN_VISIBLE = 0.5
PLAINLY_VISIBLE = 0.15  # of the input's longer side

_IS_FAR_TILE = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], dtype=bool)  # [tile, axis]
_YIQ_FROM_RGB = np.array([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


@dataclass(frozen=True)
class Layout:
    """A point (x, y) of photo `source`, as fractions of its sides, lands on input pixel `origin + (x, y) * extent`."""

    size: tuple[int, int]  # (H, W)
    source: NDArray[np.int64]  # [B, TILES], position in the batch
    origin: NDArray[np.float64]  # [B, TILES, 2]
    extent: NDArray[np.float64]  # [B, TILES, 2], negative where flipped
    centre: NDArray[np.int64]  # [B, 2], the (x, y) at which the tiles meet
    colour: NDArray[np.float64]  # [B, 3, 3], applied to RGB columns


def draw_layout(
    photo_sizes: NDArray[np.integer],
    size: tuple[int, int],
    limits: Augmentation,
    rng: np.random.Generator,
    stretch: bool = False,
) -> Layout:
    """A random layout at input `size` (H, W) for photos of `photo_sizes` ([B, 2] of width, height)."""
    count, canvas = len(photo_sizes), np.array(size[::-1])
    is_mosaic = rng.random((count, 1)) < limits.mosaic
    centre = np.where(is_mosaic, rng.uniform(0.25, 0.75, (count, 2)) * canvas, canvas).astype(np.int64)
    source = np.column_stack([np.arange(count), *(rng.permutation(count) for _ in range(TILES - 1))])

    fitted = canvas * (np.ones((count, 2)) if stretch else filled_share(photo_sizes, size))
    zoom = _factor(rng, limits.scale, (count, TILES, 1))
    aspect = _factor(rng, limits.aspect, (count, TILES, 1)) ** np.array([0.5, -0.5])
    extent = fitted[source] * zoom * aspect

    low, high = _tile_bounds(centre, canvas)
    # A tile of a mosaic may show any part of its photo. A whole image stays near the middle, as at detection time.
    freedom = np.where(is_mosaic[:, None], np.abs(high - low - extent) / 2, limits.shift * (high - low))
    middle = (low + high) / 2 + freedom * rng.uniform(-1, 1, extent.shape)
    extent = np.where(rng.random(extent.shape) < (limits.flip, limits.flip_vertical), -extent, extent)
    return Layout(size, source, middle - extent / 2, extent, centre, _colour_matrices(rng, limits, count))


def filled_share(photo_sizes: NDArray[np.integer], size: tuple[int, int]) -> NDArray[np.float64]:
    """`[N, 2]`: how much of the width and of the height of an input of `size` (H, W) each letterboxed photo fills."""
    shares = photo_sizes / np.array(size[::-1])
    return shares / shares.max(axis=1, keepdims=True)


def place_boxes(layout: Layout, boxes: list[NDArray[np.float32]]) -> NDArray[np.float32]:
    """`[T, 6]` loss targets, from each photo's rows of x1, y1, x2, y2 (fractions of its sides) and class."""
    canvas = np.array(layout.size[::-1])
    low, high = (bound.reshape(-1, 1, 2) for bound in _tile_bounds(layout.centre, canvas))
    shown = np.flatnonzero((high > low).all(axis=(1, 2)))
    per_tile = [boxes[photo] for photo in layout.source.ravel()[shown]]
    rows, tile = np.concatenate(per_tile), np.repeat(shown, [len(rows) for rows in per_tile])

    origin, extent = layout.origin.reshape(-1, 1, 2)[tile], layout.extent.reshape(-1, 1, 2)[tile]
    corners = np.sort(origin + rows[:, :4].reshape(-1, 2, 2) * extent, axis=1)
    visible = corners.clip(low[tile], high[tile])
    whole_sides, sides = corners[:, 1] - corners[:, 0], visible[:, 1] - visible[:, 0]
    needed = np.minimum(MIN_VISIBLE * whole_sides, PLAINLY_VISIBLE * canvas.max())
    keep = (sides >= np.maximum(needed, MIN_SIDE)).all(axis=1)
    targets = np.column_stack([tile // TILES, rows[:, 4], visible.mean(axis=1) / canvas, sides / canvas])
    return targets[keep].astype(np.float32)


def _tile_bounds(centre: NDArray[np.int64], canvas: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The top left and bottom right corner of every tile, each [B, TILES, 2]."""
    return np.where(_IS_FAR_TILE, centre[:, None], 0), np.where(_IS_FAR_TILE, canvas, centre[:, None])


def _factor(rng: np.random.Generator, limit: float, shape: tuple[int, ...]) -> NDArray[np.float64]:
    return (1 + limit) ** rng.uniform(-1, 1, shape)


def _colour_matrices(rng: np.random.Generator, limits: Augmentation, count: int) -> NDArray[np.float64]:
    """Hue, saturation and value changes are linear in YIQ, so together they cost one 3 × 3 product a pixel."""
    angle = 2 * np.pi * limits.hue * rng.uniform(-1, 1, count)
    saturation = _factor(rng, limits.saturation, (count,))
    change = np.zeros((count, 3, 3))
    change[:, 0, 0] = 1
    change[:, 1, 1] = change[:, 2, 2] = saturation * np.cos(angle)
    change[:, 2, 1] = saturation * np.sin(angle)
    change[:, 1, 2] = -change[:, 2, 1]
    return np.linalg.inv(_YIQ_FROM_RGB) @ change @ _YIQ_FROM_RGB * _factor(rng, limits.value, (count, 1, 1))
