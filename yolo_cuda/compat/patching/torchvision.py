"""The pieces of torchvision: `nms` and `batched_nms`."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.compat.comparison import same
from yolo_cuda.compat.patching.nms import example_rows, torchvision_threshold
from yolo_cuda.compat.patching.replacement import Differs, Piece, Plan, Swap, runs_on
from yolo_cuda.ops import batched_nms, nms
from yolo_cuda.reference.boxes import corners


def _nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Any:
    return nms(boxes, scores, torchvision_threshold(boxes, iou_threshold)) if runs_on(boxes) else NotImplemented


def _batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Any:
    if not runs_on(boxes):
        return NotImplemented
    return batched_nms(boxes, scores, idxs, torchvision_threshold(boxes, iou_threshold))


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
