"""The pieces of torchvision: `nms` and `batched_nms`."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.compat.comparison import same
from yolo_cuda.compat.patching.nms import example_rows
from yolo_cuda.compat.patching.replacement import Differs, Piece, Plan, Swap, runs_on
from yolo_cuda.ops import batched_nms, nms
from yolo_cuda.reference.boxes import corners


def _threshold(boxes: Tensor, iou_threshold: float) -> float:
    """torchvision's CPU kernel compares a float32 IoU with a double, which is as if that were rounded down."""
    if not boxes.is_cpu or boxes.dtype is torch.float64:
        return iou_threshold
    rounded = np.float32(iou_threshold)
    return float(rounded if float(rounded) <= iou_threshold else np.nextafter(rounded, np.float32("-inf")))


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Any:
    return nms(boxes, scores, _threshold(boxes, iou_threshold)) if runs_on(boxes) else NotImplemented


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    return batched_nms(boxes, scores, idxs, _threshold(boxes, iou_threshold)) if runs_on(boxes) else NotImplemented


def _piece(name: str, ours: Callable[..., Any], torchvision: ModuleType) -> Plan:
    module, rows = torchvision.ops.boxes, example_rows(1)[0]
    labels = [torch.arange(len(rows)) % 3] if ours is _batched_nms else []
    example = (corners(rows), rows[:, 4], *labels, 0.45)
    if not same(ours(*example), getattr(module, name)(*example)):
        raise Differs
    return Plan([Swap(module, name, ours)])


PIECES: dict[str, Piece] = {
    "nms": partial(_piece, "nms", _nms),
    "batched_nms": partial(_piece, "batched_nms", _batched_nms),
}
