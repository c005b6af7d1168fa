"""Greedy non-maximum suppression of boxes."""

import torch
from torch import Tensor

from yolo_cuda.common.checks import check_boxes, check_one_per_box
from yolo_cuda.ops import native


def _empty_keep(boxes: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float) -> Tensor:
    return boxes.new_empty((torch.library.get_ctx().new_dynamic_size(),), dtype=torch.int64)


@native.operator("nms(Tensor boxes, Tensor scores, Tensor? labels, float iou_threshold) -> Tensor", _empty_keep)
def _nms(boxes: Tensor, scores: Tensor, labels: Tensor | None, iou_threshold: float) -> Tensor:
    keep = torch.empty_like(scores, dtype=torch.int64)
    labels = None if labels is None else labels.contiguous()
    return keep.resize_(native.lib.nms(native.where(boxes), boxes, scores, labels, iou_threshold, keep))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """As `torchvision.ops.nms`: the indices of the kept `[N, 4]` xyxy boxes, by falling score. Syncs once."""
    check_boxes(boxes, scores)
    return _nms(boxes, scores, None, float(iou_threshold))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """As `torchvision.ops.batched_nms`: `nms` in which only boxes with equal `idxs` suppress each other."""
    check_boxes(boxes, scores)
    check_one_per_box("idxs", idxs, boxes)
    if idxs.dtype is not torch.int64:
        # Equal floats have equal bits, once adding zero has turned -0.0 into 0.0.
        idxs = (idxs.detach().double() + 0.0).view(torch.int64) if idxs.is_floating_point() else idxs.long()
    return _nms(boxes, scores, idxs, float(iou_threshold))
