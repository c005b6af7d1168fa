"""Decode."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_cuda.common.checks import check_heads, real_dtype
from yolo_cuda.common.spec import MAX_SIZE_LOGIT, HeadSpec
from yolo_cuda.reference.constants import constant


def by_anchor(head: Tensor, num_classes: int) -> Tensor:
    """A head as `[B, A, gh, gw, 5+C]` in the type of the arithmetic."""
    if head.dim() == 4:
        head = head.unflatten(1, (-1, 5 + num_classes)).permute(0, 1, 3, 4, 2)
    return head.to(real_dtype(head.dtype))


def centre_offsets(logits: Tensor, scale_xy: float) -> Tensor:
    """From the cell's corner, in cells."""
    return scale_xy * logits[..., :2].sigmoid() - (scale_xy - 1) / 2


def side_factors(logits: Tensor, wh: str) -> Tensor:
    """Width and height, in the anchor's."""
    clamped = logits[..., 2:4].clamp(-MAX_SIZE_LOGIT, MAX_SIZE_LOGIT)
    return clamped.exp() if wh == "exp" else (2 * clamped.sigmoid()).square()


def decode_boxes(logits: Tensor, spec: HeadSpec, head: int) -> Tensor:
    """`[B, A, gh, gw, 4]`: cx, cy, w, h in input pixels."""
    lines, columns = (torch.arange(size, device=logits.device) for size in logits.shape[2:4])
    cells = torch.stack(torch.meshgrid(columns, lines, indexing="xy"), dim=-1)
    centres = (centre_offsets(logits, spec.scale_xy[head]) + cells) * spec.strides[head]
    sides = side_factors(logits, spec.wh) * constant(spec.anchors[head], logits)[:, None, None]
    return torch.cat((centres, sides), dim=-1)


def decode(heads: Sequence[Tensor], spec: HeadSpec) -> Tensor:
    """The twin of `yolo_cuda.decode`."""
    check_heads(heads, spec)
    rows = []
    for index, head in enumerate(heads):
        logits = by_anchor(head, spec.num_classes)
        rows.append(torch.cat((decode_boxes(logits, spec, index), logits[..., 4:].sigmoid()), dim=-1).flatten(1, 3))
    return torch.cat(rows, dim=1)
