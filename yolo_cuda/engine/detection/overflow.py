"""float16 ends at 65,504. An image whose activations go beyond that would get no detections, so it is run again."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from yolo_cuda.common.results import Detections


class CheckedDetections(Detections):
    """`Detections` that know, on the device, for which images they are not to be trusted."""

    overflowed: Tensor | None = None  # [B] bool; None in any precision but float16
    in_float32: Callable[[], Detections]  # runs the batch again

    def to_rows(self) -> Tensor:
        """`[B, max_det, 6]` of x1, y1, x2, y2, score and class, all NaN for an image that overflowed."""
        rows = torch.cat((self.boxes, self.scores[..., None], self.labels[..., None]), dim=2)
        return rows if self.overflowed is None else rows.masked_fill_(self.overflowed[:, None, None], math.nan)

    def to_list(self) -> list[Tensor]:
        """As `Detections.to_list`, with the results of float32 for the images that overflowed."""
        if self.overflowed is None:
            return super().to_list()
        counts = self.counts.masked_fill(self.overflowed, -1).tolist()
        redone = self.in_float32().to_list() if -1 in counts else []
        return [
            redone[image] if count < 0 else rows[:count]
            for image, (rows, count) in enumerate(zip(self.to_rows(), counts, strict=True))
        ]


def has_overflowed(heads: Sequence[Tensor]) -> Tensor:
    """`[B]` bool, without a sync. Infinities spread to the heads, and a float32 sum of finite float16 stays finite."""
    sums = [head.sum(tuple(range(1, head.ndim)), dtype=torch.float32) for head in heads]
    return ~torch.stack(sums).sum(0).isfinite()
