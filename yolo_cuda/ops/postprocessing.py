"""Threshold, sort and NMS for a whole batch, from raw heads or from decoded rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes, check_heads, real_dtype
from yolo_cuda.common.results import Detections
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.common.suppression import RowFormat, SelectionOptions, selection_options
from yolo_cuda.ops import native

MAX_CANDIDATES = 30_000  # other libraries' cap on the boxes of one image that enter NMS
_NO_LIMIT = 2**31 - 1
_YOLOV3_ROWS = RowFormat()


def _empty_detections(heads: Sequence[Tensor], max_det: int, *_: Any) -> list[Tensor]:
    batch = heads[0].shape[0]
    scores = heads[0].new_empty((batch, max_det), dtype=real_dtype(heads[0].dtype))
    labels = torch.empty_like(scores, dtype=torch.int64)
    return [scores.new_empty((batch, max_det, 4)), scores, labels, torch.empty_like(labels), labels.new_empty((batch,))]


@native.operator(
    "postprocess(Tensor[] heads, SymInt max_det, HeadSpec spec, SelectionOptions options) -> Tensor[]",
    _empty_detections,
)
def _postprocess(heads: Sequence[Tensor], max_det: int, spec: HeadSpec, options: SelectionOptions) -> list[Tensor]:
    results = _empty_detections(heads, max_det)
    native.lib.postprocess(native.where(heads[0]), native.kernel_spec(spec), heads, options, max_det, *results)
    return results


def _empty_packed(rows: Tensor, max_det: int, *_: Any) -> list[Tensor]:
    batch = rows.shape[0]
    indices = rows.new_empty((batch, max_det), dtype=torch.int64)
    return [rows.new_empty((batch, max_det, 6), dtype=real_dtype(rows.dtype)), indices, indices.new_empty((batch,))]


@native.operator(
    "select_rows(Tensor rows, SymInt max_det, int max_nms, SymInt num_classes, RowFormat row_format, "
    "SelectionOptions options) -> Tensor[]",
    _empty_packed,
)
def _select_rows(
    rows: Tensor, max_det: int, max_nms: int, num_classes: int, row_format: RowFormat, options: SelectionOptions
) -> list[Tensor]:
    results = _empty_packed(rows, max_det)
    native.lib.select_rows(native.where(rows), rows, num_classes, row_format, options, max_det, max_nms, *results)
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
    diou_beta: float | None = None,
) -> Detections:
    """Raw heads to detections by exact greedy NMS over all candidates, with fixed shapes and no host sync.

    Args:
        heads: Each `[B, A·(5+C), gh, gw]` or `[B, A, gh, gw, 5+C]`, in the order of `spec.strides`.
        spec: The heads' anchors, strides and decode rule.
        conf_thres: A candidate's score, objectness × class probability, must be above this.
        iou_thres: A candidate is dropped if its IoU with a better, kept one of its class is above this.
        max_det: The most detections for one image, and the length to which the results are padded.
        multi_label: Whether a row offers every class as a candidate, or only its best.
        agnostic: Whether candidates of different classes suppress each other too.
        classes: If given, the only classes that stay candidates.
        diou_beta: For Darknet's DIoU-NMS, `(centre distance² / hull diagonal²) ** diou_beta` is taken off each IoU.

    Returns:
        Each image's detections by falling score, in input pixels, without gradient.
    """
    check_heads(heads, spec)
    options = selection_options(
        conf_thres, iou_thres, max_det, multi_label, agnostic, classes, diou_beta, spec.num_classes
    )
    return Detections(*_postprocess(heads, int(max_det), spec, options))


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
    row_format: RowFormat = _YOLOV3_ROWS,
) -> list[Tensor]:
    """`postprocess` for `[B, N, channels]` rows of cx, cy, w, h, objectness if they have it, and class probabilities.

    Only the best `max_nms` candidates of an image are considered. Returns padded detections `[B, n, 6]`, their rows
    `[B, n]`, and counts `[B]`. Boxes and scores carry the gradient, if `rows` wants one.
    """
    options = selection_options(conf_thres, iou_thres, max_det, multi_label, agnostic, classes)
    if num_classes < 1 or rows.shape[2] < 4 + row_format.has_objectness + num_classes:
        raise ValueError(f"prediction has {rows.shape[2]} channels, which cannot hold a box and {num_classes} classes")
    if row_format.rotated and rows.shape[2] == 4 + row_format.has_objectness + num_classes:
        raise ValueError(f"prediction has no channel for an angle after its {num_classes} classes: set nc")
    if max_nms < 0:
        raise ValueError(f"max_nms must not be negative, got {max_nms}")
    max_det = min(max_det, max_nms, rows.shape[1] * (num_classes if multi_label else 1))
    detections, indices, counts = _select_rows(rows, max_det, min(max_nms, _NO_LIMIT), num_classes, row_format, options)
    if rows.requires_grad and torch.is_grad_enabled():
        detections = _with_gradient(detections[..., 5:], gather_rows(rows, indices), rows.dtype, row_format)
    return [detections, indices, counts]


def gather_rows(rows: Tensor, indices: Tensor) -> Tensor:
    """`[B, n, channels]`: the row of each detection, and the first row for padding."""
    picked = rows.gather(1, indices.clamp(min=0).unsqueeze(2).expand(-1, -1, rows.shape[2]))
    if picked.requires_grad:  # a NaN in the first row must not leak into its gradient
        picked = picked.masked_fill(indices.unsqueeze(2) < 0, 0)
    return picked.to(real_dtype(rows.dtype))


def _with_gradient(labels: Tensor, picked: Tensor, stored_as: torch.dtype, row_format: RowFormat) -> Tensor:
    """The kernel's detections again, bit for bit, from their rows by operations that autograd follows."""
    boxes = picked[..., :4]
    if not row_format.rotated:
        boxes = torch.cat((boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2), dim=2)
        boxes = boxes.to(stored_as).to(boxes.dtype) if row_format.round_corners else boxes
    scores = picked.gather(2, 4 + row_format.has_objectness + labels.long().clamp(min=0))
    if row_format.has_objectness:
        scores = scores * picked[..., 4:5]
    return torch.cat((boxes, scores, labels), dim=2)
