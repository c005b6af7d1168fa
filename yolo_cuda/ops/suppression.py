"""Non-maximum suppression of boxes."""

from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.suppression import (
    ROTATED,
    UPRIGHT,
    check_idxs_given,
    check_probiou_threshold,
    checked_boxes,
    checked_diou_beta,
    holds_no_boxes,
    no_indices,
)
from yolo_cuda.ops import native, nms_onnx
from yolo_cuda.utils.torch_internals import is_recording

_ARGUMENTS = "Tensor boxes, Tensor scores, Tensor? idxs, float iou_threshold"


def _empty_keep(boxes: Tensor, *_: Any) -> Tensor:
    return boxes.new_empty((torch.library.get_ctx().new_dynamic_size(),), dtype=torch.int64)


# TorchScript calls an operator without the Python around it, so these two check their arguments themselves.
def _run_nms(boxes: Tensor, scores: Tensor, idxs: Tensor | None, threshold: float, diou_beta: float | None) -> Tensor:
    diou_beta = checked_diou_beta(diou_beta)
    if holds_no_boxes(boxes):
        return no_indices(boxes)
    tensors = checked_boxes(boxes, scores, idxs, UPRIGHT)
    keep = torch.empty_like(tensors[1], dtype=torch.int64)
    return keep.resize_(native.lib.nms(native.where(boxes), *tensors, keep, threshold=threshold, diou_beta=diou_beta))


@native.operator(f"nms_rotated({_ARGUMENTS}) -> Tensor", _empty_keep)
def _nms_rotated(boxes: Tensor, scores: Tensor, idxs: Tensor | None, threshold: float) -> Tensor:
    check_probiou_threshold(threshold)
    if holds_no_boxes(boxes):
        return no_indices(boxes)
    tensors = checked_boxes(boxes, scores, idxs, ROTATED)
    keep = torch.empty_like(tensors[1], dtype=torch.int64)
    return keep.resize_(native.lib.nms_rotated(native.where(boxes), *tensors, keep, threshold=threshold))


_nms = native.Operator(f"nms_kernel({_ARGUMENTS}, float? diou_beta) -> Tensor", _empty_keep, _run_nms)


def _nms_or_onnx(*arguments: Any) -> Tensor:
    # The TorchScript-based exporter stops recording within an operator, and needs its true result.
    to_onnx = torch.onnx.is_in_onnx_export() and is_recording()
    return nms_onnx.decomposed(*arguments) if to_onnx else _nms(*arguments)


# Graphs record this composite operator, so one that was captured earlier can still be exported to ONNX.
_library = torch.library.Library("yolo_cuda", "FRAGMENT")
_library.define(f"nms({_ARGUMENTS}, float? diou_beta) -> Tensor")
_library.impl("nms", _nms_or_onnx, "CompositeImplicitAutograd")
torch.onnx.register_custom_op_symbolic("yolo_cuda::nms", nms_onnx.symbolic, nms_onnx.OLDEST_OPSET)


def _nms_from_python(*arguments: Any) -> Tensor:
    if not is_recording():
        return _run_nms(*arguments)
    if torch.compiler.is_exporting() and torch.onnx.is_in_onnx_export():
        return nms_onnx.decomposed(*arguments)
    return torch.ops.yolo_cuda.nms(*arguments)


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, diou_beta: float | None = None) -> Tensor:
    """Greedy non-maximum suppression, as `torchvision.ops.nms`. Syncs once.

    Args:
        boxes: `[N, 4]` of x1, y1, x2, y2, in any floating-point type or quantised.
        scores: `[N]`.
        iou_threshold: A box is dropped if its IoU with a better, kept box is above this.
        diou_beta: For Darknet's DIoU-NMS, `(centre distance² / hull diagonal²) ** diou_beta` is taken off each IoU.

    Returns:
        The int64 indices of the kept boxes by falling score, and equal scores by index.
    """
    if torch.jit.is_scripting():
        return torch.ops.yolo_cuda.nms(boxes, scores, None, iou_threshold, diou_beta)
    return _nms_from_python(boxes, scores, None, iou_threshold, diou_beta)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, diou_beta: float | None = None
) -> Tensor:
    """`nms` within each class, as `torchvision.ops.batched_nms`. Syncs once.

    Args:
        boxes: `[N, 4]` of x1, y1, x2, y2, in any floating-point type or quantised.
        scores: `[N]`.
        idxs: `[N]` of any numbers. Only boxes with equal ones suppress each other.
        iou_threshold: A box is dropped if its IoU with a better, kept box is above this.
        diou_beta: For Darknet's DIoU-NMS, `(centre distance² / hull diagonal²) ** diou_beta` is taken off each IoU.

    Returns:
        The int64 indices of the kept boxes of all classes by falling score, and equal scores by index.
    """
    if torch.jit.is_scripting():
        return torch.ops.yolo_cuda.nms(boxes, scores, idxs, iou_threshold, diou_beta)
    check_idxs_given(idxs, boxes)
    return _nms_from_python(boxes, scores, idxs, iou_threshold, diou_beta)


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None) -> Tensor:
    """Non-maximum suppression of rotated boxes, as ultralytics does it, in memory linear in N. Syncs once.

    Args:
        boxes: `[N, 5]` of cx, cy, w, h and the angle in radians.
        scores: `[N]`.
        iou_threshold: From 0 to 1. A box is dropped if its ProbIoU with any better box, kept or not, is above this.
        idxs: `[N]` of any numbers. If given, only boxes with equal ones suppress each other.

    Returns:
        The int64 indices of the kept boxes by falling score, and equal scores by index.
    """
    if torch.jit.is_scripting():
        return torch.ops.yolo_cuda.nms_rotated(boxes, scores, idxs, iou_threshold)
    return _nms_rotated(boxes, scores, idxs, iou_threshold)
