"""Letterbox, mosaic, affine and colour for a whole batch in one resampling, on whichever device holds the pixels.

The decoded photos lie one below the other in one uint8 texture atlas. Nothing is rotated, so the place there that
an output pixel reads follows from one table for its column and one for its row.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import grid_sample

from yolo_cuda.data.augment import Layout

GREY = 0.5
_OUTSIDE = -4.0  # the atlas spans -1 to 1


class RawBatch(NamedTuple):
    """What crosses to the device."""

    atlas: Tensor  # [sum of heights, greatest width, 3] uint8
    columns: Tensor  # [B, 2, W]: x in the atlas, in the top and in the bottom tiles
    rows: Tensor  # [B, 2, H]: y in the atlas, in the left and in the right tiles
    centre: Tensor  # [B, 2]
    colour: Tensor  # [B, 3, 3]

    def to(self, device: torch.device) -> Self:
        return type(self)(*(tensor.to(device, non_blocking=True) for tensor in self))


def pack(photos: list[NDArray[np.uint8]], layout: Layout, pin_memory: bool = False) -> RawBatch:
    """Put RGB photos and their layout into a few host tensors."""
    sizes = np.array([photo.shape[1::-1] for photo in photos])
    tops = np.cumsum(sizes[:, 1]) - sizes[:, 1]
    height, width = int(sizes[:, 1].sum()), int(sizes[:, 0].max())
    atlas = torch.empty((height, width, 3), dtype=torch.uint8, pin_memory=pin_memory)
    pixels = atlas.numpy()
    for photo, top, (w, h) in zip(photos, tops, sizes, strict=True):
        pixels[top : top + h, :w] = photo
        pixels[top : top + h, w:] = 0

    x = _atlas_positions(layout, 0, np.zeros_like(tops), sizes[:, 0], width)
    y = _atlas_positions(layout, 1, tops, sizes[:, 1], height)
    columns = np.where(np.arange(layout.size[1]) < layout.centre[:, 0, None, None], x[:, 0::2], x[:, 1::2])
    rows = np.where(np.arange(layout.size[0]) < layout.centre[:, 1, None, None], y[:, :2], y[:, 2:])
    tables = [torch.from_numpy(table.astype(np.float32)) for table in (columns, rows, layout.centre, layout.colour)]
    return RawBatch(atlas, *(table.pin_memory() if pin_memory else table for table in tables))


def render(batch: RawBatch) -> Tensor:
    """Float32 RGB images in [0, 1], `[B, 3, H, W]` in channels_last."""
    count, height, width = len(batch.centre), batch.rows.shape[2], batch.columns.shape[2]
    device = batch.atlas.device
    is_left = torch.arange(width, device=device) < batch.centre[:, 0, None, None]
    is_top = torch.arange(height, device=device)[:, None] < batch.centre[:, 1, None, None]
    grid = torch.empty((count, 2, height, width), dtype=torch.float32, device=device)
    torch.where(is_top, batch.columns[:, 0, None], batch.columns[:, 1, None], out=grid[:, 0])
    torch.where(is_left, batch.rows[:, 0, :, None], batch.rows[:, 1, :, None], out=grid[:, 1])

    # Sampling gives 0 outside the atlas, so grey is made the zero.
    atlas = batch.atlas.float().sub_(255 * GREY).permute(2, 0, 1).expand(count, -1, -1, -1)
    sampled = grid_sample(atlas, grid.permute(0, 2, 3, 1), align_corners=False).flatten(2)
    planes = torch.baddbmm(GREY * batch.colour.sum(2, keepdim=True), batch.colour, sampled, alpha=1 / 255)
    images = planes.new_empty((count, height, width, 3)).permute(0, 3, 1, 2)
    return torch.clamp(planes.view_as(images), 0, 1, out=images)


def _atlas_positions(
    layout: Layout, axis: int, starts: NDArray[np.int64], lengths: NDArray[np.int64], atlas_length: int
) -> NDArray[np.float64]:
    """`[B, TILES, W or H]`: what each output column (axis 0) or row (axis 1) would read in each tile."""
    pixel_centres = np.arange(layout.size[1 - axis]) + 0.5
    fraction = (pixel_centres - layout.origin[..., axis, None]) / layout.extent[..., axis, None]
    start, length = starts[layout.source][..., None], lengths[layout.source][..., None]
    # Half a pixel from the edge, interpolation would begin to mix in the neighbour in the atlas.
    position = start + (fraction * length).clip(0.5, length - 0.5)
    return np.where((fraction >= 0) & (fraction < 1), 2 * position / atlas_length - 1, _OUTSIDE)
