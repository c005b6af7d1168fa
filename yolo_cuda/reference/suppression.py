"""NMS and post-processing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes, check_thresholds, class_list, real_dtype
from yolo_cuda.common.results import Detections
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.common.suppression import (
    ROTATED,
    UPRIGHT,
    check_idxs_given,
    check_probiou_threshold,
    checked_boxes,
    checked_diou_beta,
    holds_no_boxes,
    is_among,
    no_indices,
)
from yolo_cuda.reference.boxes import corners, distance_penalty, iou, probiou
from yolo_cuda.reference.decoding import decode

_PAIRS_AT_ONCE = 1 << 20


def _ranked(boxes: Tensor, scores: Tensor, idxs: Tensor | None, columns: tuple[str, ...]) -> tuple[Tensor, ...]:
    """The boxes' indices by falling score, and the boxes and their classes in that order."""
    boxes, scores, idxs = checked_boxes(boxes, scores, idxs, columns)
    order = scores.argsort(descending=True, stable=True)
    boxes = boxes.detach().to(real_dtype(torch.promote_types(boxes.dtype, scores.dtype)))
    return order, boxes[order], torch.zeros_like(order) if idxs is None else idxs[order]


def _greedy(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, threshold: float, diou_beta: float | None, limit: int | None
) -> Tensor:
    diou_beta = checked_diou_beta(diou_beta)
    if holds_no_boxes(boxes):
        return no_indices(boxes)
    order, boxes, groups = _ranked(boxes, scores, idxs, UPRIGHT)
    waiting = torch.arange(len(order), device=order.device)
    kept = [waiting[:0]]
    while len(waiting) and len(kept) - 1 != limit:
        best, waiting = waiting[:1], waiting[1:]
        kept.append(best.clone())  # a view would hold on to all of `waiting`
        overlap = iou(boxes[best], boxes[waiting])
        if diou_beta is not None:
            overlap = overlap - distance_penalty(boxes[best], boxes[waiting], diou_beta)
        waiting = waiting[~((overlap > threshold) & (groups[waiting] == groups[best]))]
    return order[torch.cat(kept)]


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, diou_beta: float | None = None) -> Tensor:
    """The twin of `yolo_cuda.nms`."""
    return _greedy(boxes, scores, None, iou_threshold, diou_beta, limit=None)


def batched_nms(
    boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float, diou_beta: float | None = None
) -> Tensor:
    """The twin of `yolo_cuda.batched_nms`."""
    check_idxs_given(idxs, boxes)
    return _greedy(boxes, scores, idxs, iou_threshold, diou_beta, limit=None)


def nms_rotated(boxes: Tensor, scores: Tensor, iou_threshold: float, idxs: Tensor | None = None) -> Tensor:
    """The twin of `yolo_cuda.nms_rotated`."""
    check_probiou_threshold(iou_threshold)
    if holds_no_boxes(boxes):
        return no_indices(boxes)
    order, boxes, groups = _ranked(boxes, scores, idxs, ROTATED)
    ranks = torch.arange(len(order), device=order.device)
    suppressed = []
    for own in ranks[:, None].split(1 + _PAIRS_AT_ONCE // len(order)):
        clashes = (probiou(boxes[own], boxes) > iou_threshold) & (groups[own] == groups)
        suppressed.append((clashes & (ranks < own)).any(1))
    return order[~torch.cat(suppressed)]


def postprocess(
    heads: Sequence[Tensor],
    spec: HeadSpec,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    max_det: int = 300,
    multi_label: bool = False,
    agnostic: bool = False,
    classes: Classes = None,
    diou_beta: float | None = None,
) -> Detections:
    """The twin of `yolo_cuda.postprocess`."""
    rows = decode(heads, spec).detach()
    wanted = class_list(classes, spec.num_classes)
    return select(rows, conf_thres, iou_thres, max_det, multi_label, agnostic, wanted, diou_beta)


def select(
    rows: Tensor,
    conf_thres: float,
    iou_thres: float,
    max_det: int,
    multi_label: bool,
    agnostic: bool,
    classes: list[int] | None,
    diou_beta: float | None = None,
) -> Detections:
    """`postprocess` from decoded rows."""
    check_thresholds(conf_thres, iou_thres, max_det)
    absent = torch.full((len(rows), max_det), -1, device=rows.device)
    boxes, scores = rows.new_zeros((len(rows), max_det, 4)), rows.new_zeros((len(rows), max_det))
    result = Detections(boxes, scores, absent, absent.clone(), absent.new_zeros(len(rows)))
    all_labels = torch.arange(rows.shape[2] - 5, device=rows.device)
    wanted = is_among(all_labels, classes)
    for image, image_rows in enumerate(rows):
        boxes, scores = corners(image_rows), image_rows[:, 4:5] * image_rows[:, 5:]
        offered = (scores > conf_thres) & wanted & ~boxes.isnan().any(1, keepdim=True)
        if not multi_label:
            offered &= all_labels == scores.argmax(1, keepdim=True)
        row, label = offered.nonzero(as_tuple=True)
        groups = None if agnostic else label
        keep = _greedy(boxes[row], scores[row, label], groups, iou_thres, diou_beta, max_det)
        row, label = row[keep], label[keep]
        for field, values in zip(result[:4], (boxes[row], scores[row, label], label, row), strict=True):
            field[image, : len(keep)] = values
        result.counts[image].fill_(len(keep))
    return result
