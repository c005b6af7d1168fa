"""Greedy NMS and post-processing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes, check_boxes, check_one_per_box, check_thresholds, class_list, real_dtype
from yolo_cuda.common.results import Detections
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.reference.boxes import corners, iou
from yolo_cuda.reference.decoding import decode


def _greedy(boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, limit: int) -> Tensor:
    boxes = boxes.detach().to(real_dtype(torch.promote_types(boxes.dtype, scores.dtype)))
    waiting = scores.argsort(descending=True, stable=True)
    keep = waiting.new_empty(min(limit, len(waiting)))
    kept = 0
    while len(waiting) and kept < limit:
        best, waiting = waiting[0], waiting[1:]
        keep[kept] = best
        kept += 1
        waiting = waiting[~((iou(boxes[best], boxes[waiting]) > iou_threshold) & (groups[waiting] == groups[best]))]
    return keep[:kept]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The twin of `yolo_cuda.nms`."""
    check_boxes(boxes, scores)
    return _greedy(boxes, scores, torch.zeros_like(scores), iou_threshold, len(boxes))


def batched_nms(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    """The twin of `yolo_cuda.batched_nms`."""
    check_boxes(boxes, scores)
    check_one_per_box("idxs", idxs, boxes)
    return _greedy(boxes, scores, idxs, iou_threshold, len(boxes))


def postprocess(
    heads: Sequence[Tensor],
    spec: HeadSpec,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    max_det: int = 300,
    multi_label: bool = False,
    agnostic: bool = False,
    classes: Classes = None,
) -> Detections:
    """The twin of `yolo_cuda.postprocess`."""
    check_thresholds(conf_thres, iou_thres, max_det)
    rows = decode(heads, spec).detach()
    return select(rows, conf_thres, iou_thres, max_det, multi_label, agnostic, class_list(classes, spec.num_classes))


def select(
    rows: Tensor,
    conf_thres: float,
    iou_thres: float,
    max_det: int,
    multi_label: bool,
    agnostic: bool,
    classes: list[int] | None,
) -> Detections:
    """`postprocess` from decoded rows."""
    absent = torch.full((len(rows), max_det), -1, device=rows.device)
    boxes, scores = rows.new_zeros((len(rows), max_det, 4)), rows.new_zeros((len(rows), max_det))
    result = Detections(boxes, scores, absent, absent.clone(), absent.new_zeros(len(rows)))
    all_labels = torch.arange(rows.shape[2] - 5, device=rows.device)
    for image, image_rows in enumerate(rows):
        boxes, scores = corners(image_rows), image_rows[:, 4:5] * image_rows[:, 5:]
        offered = (scores > conf_thres) & ~boxes.isnan().any(1, keepdim=True)
        if not multi_label:
            offered &= all_labels == scores.argmax(1, keepdim=True)
        if classes is not None:
            offered &= torch.isin(all_labels, all_labels.new_tensor(classes))
        row, label = offered.nonzero(as_tuple=True)
        keep = _greedy(boxes[row], scores[row, label], label * (not agnostic), iou_thres, max_det)
        row, label = row[keep], label[keep]
        for field, values in zip(result[:4], (boxes[row], scores[row, label], label, row), strict=True):
            field[image, : len(keep)] = values
        result.counts[image] = len(keep)
    return result
