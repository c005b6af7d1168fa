"""Threshold, sort and NMS for a whole batch, from raw heads or from decoded rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes, check_heads, check_thresholds, class_list, real_dtype
from yolo_cuda.common.results import Detections
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.ops import native

MAX_CANDIDATES = 30_000  # other libraries' cap on the boxes of one image that enter NMS
_NO_LIMIT = 2**31 - 1
_OPTIONS = "float conf_thres, float iou_thres, bool multi_label, bool agnostic, int[]? classes"


def _empty_detections(heads: Sequence[Tensor], literal: str, max_det: int, *_: Any) -> list[Tensor]:
    batch = heads[0].shape[0]
    scores = heads[0].new_empty((batch, max_det), dtype=real_dtype(heads[0].dtype))
    labels = torch.empty_like(scores, dtype=torch.int64)
    return [scores.new_empty((batch, max_det, 4)), scores, labels, torch.empty_like(labels), labels.new_empty((batch,))]


@native.operator(f"postprocess(Tensor[] heads, str spec, SymInt max_det, {_OPTIONS}) -> Tensor[]", _empty_detections)
def _postprocess(heads: Sequence[Tensor], literal: str, max_det: int, *options: Any) -> list[Tensor]:
    boxes, scores, labels, indices, counts = results = _empty_detections(heads, literal, max_det)
    spec = native.kernel_spec(literal)
    inputs = (spec, heads, spec.classes, True, max_det, _NO_LIMIT)
    native.lib.postprocess(native.where(boxes), *inputs, *options, boxes, scores, labels, None, indices, counts)
    return results


def _empty_packed(rows: Tensor, num_classes: int, has_objectness: bool, max_det: int, *_: Any) -> list[Tensor]:
    batch = rows.shape[0]
    indices = rows.new_empty((batch, max_det), dtype=torch.int64)
    return [rows.new_empty((batch, max_det, 6), dtype=real_dtype(rows.dtype)), indices, indices.new_empty((batch,))]


@native.operator(
    f"select_rows(Tensor rows, SymInt num_classes, bool has_objectness, SymInt max_det, int max_nms, {_OPTIONS})"
    " -> Tensor[]",
    _empty_packed,
)
def _select_rows(rows: Tensor, *arguments: Any) -> list[Tensor]:
    results = _empty_packed(rows, *arguments)
    native.lib.postprocess(native.where(rows), None, (rows,), *arguments, None, None, None, *results)
    return results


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
    """Raw heads to detections by exact greedy NMS over all candidates, with fixed shapes and no host sync.

    A row offers its best class, or every class with `multi_label`, if objectness x class probability is above
    `conf_thres`. `classes` then keeps only those listed. With `agnostic`, different classes suppress each other.
    """
    check_heads(heads, spec)
    check_thresholds(conf_thres, iou_thres, max_det)
    wanted = class_list(classes, spec.num_classes)
    options = (float(conf_thres), float(iou_thres), bool(multi_label), bool(agnostic), wanted)
    return Detections(*_postprocess(heads, spec.literal, int(max_det), *options))


def select_rows(
    rows: Tensor,
    num_classes: int,
    conf_thres: float,
    iou_thres: float,
    classes: Classes,
    agnostic: bool = False,
    multi_label: bool = False,
    max_det: int = 300,
    max_nms: int = MAX_CANDIDATES,
    has_objectness: bool = True,
) -> list[Tensor]:
    """`postprocess` for `[B, N, channels]` rows of cx, cy, w, h, objectness if they have it, and class probabilities.

    Only the best `max_nms` candidates of an image are considered. Returns padded detections `[B, n, 6]`, their rows
    `[B, n]`, and counts `[B]`.
    """
    check_thresholds(conf_thres, iou_thres, max_det)
    if num_classes < 1 or rows.shape[2] < 4 + has_objectness + num_classes:
        raise ValueError(f"prediction has {rows.shape[2]} channels, which cannot hold a box and {num_classes} classes")
    if max_nms < 0:
        raise ValueError(f"max_nms must not be negative, got {max_nms}")
    max_det = min(max_det, max_nms, rows.shape[1] * (num_classes if multi_label else 1))
    options = (float(conf_thres), float(iou_thres), bool(multi_label), bool(agnostic), class_list(classes))
    return _select_rows(rows, num_classes, has_objectness, max_det, max_nms, *options)
