"""What the loss and post-processing return."""

from typing import NamedTuple

import torch
from torch import Tensor


class Loss(NamedTuple):
    """0-d tensors. The parts are unweighted, and `total` is their weighted sum."""

    total: Tensor
    box: Tensor
    obj: Tensor
    cls: Tensor


class Detections(NamedTuple):
    """The detections of a batch by falling score, padded with 0 in boxes and scores and -1 in labels and indices."""

    boxes: Tensor  # [B, max_det, 4]: x1, y1, x2, y2
    scores: Tensor  # [B, max_det]
    labels: Tensor  # [B, max_det]
    indices: Tensor  # [B, max_det]: the row in `decode`
    counts: Tensor  # [B]

    def to_list(self) -> list[Tensor]:
        """One `[n, 6]` tensor of x1, y1, x2, y2, score, class for each image. Syncs once."""
        packed = torch.cat((self.boxes, self.scores.unsqueeze(2), self.labels.unsqueeze(2)), dim=2)
        return strip_padding(packed, self.counts.tolist())


def strip_padding(padded: Tensor, counts: list[int]) -> list[Tensor]:
    """`padded[image, : counts[image]]` for each image."""
    if padded.requires_grad:  # autograd refuses changes in place to the views below
        return [rows[:count].clone() for rows, count in zip(padded, counts, strict=True)]
    length = padded.shape[1]
    sizes = [size for count in counts for size in (count, length - count)]
    return list(padded.flatten(0, 1).split_with_sizes(sizes)[::2])
