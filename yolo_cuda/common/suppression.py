"""The arguments of NMS and post-processing, checked once for the kernels and the reference."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from yolo_cuda.common.checks import FLOATS, Classes, check_float_tensor, check_thresholds, class_list
from yolo_cuda.utils.errors import InputError

UPRIGHT = ("x1", "y1", "x2", "y2")
ROTATED = ("cx", "cy", "w", "h", "angle")


class BoxesError(ValueError, RuntimeError):
    """Tensors that do not fit together. torchvision's NMS raises a RuntimeError for those, which callers may catch."""


class SelectionOptions(NamedTuple):
    """How candidates become detections. `postprocess` explains the fields."""

    conf_thres: float
    iou_thres: float
    diou_beta: float | None
    multi_label: bool
    agnostic: bool
    classes: tuple[int, ...] | None


class RowFormat(NamedTuple):
    """What a decoded row holds besides cx, cy, w, h and the class probabilities."""

    has_objectness: bool = True
    rotated: bool = False  # the last channel is an angle; boxes stay cx, cy, w, h, and `nms_rotated`'s rule applies
    round_corners: bool = False  # corners are rounded to the rows' own type, as if computed in it


def selection_options(
    conf_thres: float,
    iou_thres: float,
    max_det: int,
    multi_label: bool,
    agnostic: bool,
    classes: Classes,
    diou_beta: float | None = None,
    num_classes: int | None = None,
) -> SelectionOptions:
    """With `num_classes`, a class that the model does not have is an error."""
    check_thresholds(conf_thres, iou_thres, max_det)
    listed = class_list(classes, num_classes)
    wanted = None if listed is None else tuple(listed)
    return SelectionOptions(
        float(conf_thres), float(iou_thres), checked_diou_beta(diou_beta), bool(multi_label), bool(agnostic), wanted
    )


def checked_diou_beta(diou_beta: float | None) -> float | None:
    if diou_beta is None:
        return None
    if not 0 < diou_beta < math.inf:
        raise InputError(f"diou_beta must be a positive number, or None for plain IoU, got {diou_beta}")
    return float(diou_beta)


def check_probiou_threshold(iou_threshold: float) -> None:
    if not 0 <= iou_threshold <= 1:
        raise InputError(f"iou_threshold must be from 0 to 1, got {iou_threshold}")


def holds_no_boxes(boxes: Tensor) -> bool:
    """Then the other arguments are not looked at, as in torchvision, and `torch.tensor([])` will do for the boxes."""
    return isinstance(boxes, Tensor) and boxes.numel() == 0


def no_indices(boxes: Tensor) -> Tensor:
    return torch.empty(0, dtype=torch.int64, device=boxes.device)


def check_idxs_given(idxs: Tensor | None, boxes: Tensor) -> None:
    if idxs is None and not holds_no_boxes(boxes):
        raise TypeError("idxs must be a tensor, got None")


def checked_boxes(
    boxes: Tensor, scores: Tensor, idxs: Tensor | None, columns: tuple[str, ...]
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The boxes and scores as floats, and any class indices as contiguous int64."""
    boxes, scores = _as_floats("boxes", boxes), _as_floats("scores", scores)
    shape = boxes.shape
    if len(shape) != 2 or shape[1] != len(columns):
        raise BoxesError(f"boxes has shape {list(shape)}, expected [N, {len(columns)}]: {', '.join(columns)}")
    _check_one_per_box("scores", scores, shape[0], boxes)
    if idxs is None:
        return boxes, scores, None
    if not isinstance(idxs, Tensor):
        raise TypeError(f"idxs must be a tensor, got {type(idxs).__name__}")
    _check_one_per_box("idxs", idxs, shape[0], boxes)
    if idxs.dtype is not torch.int64:
        # Equal floats have equal bits, once adding zero has turned -0.0 into 0.0.
        idxs = (idxs.detach().double() + 0.0).view(torch.int64) if idxs.is_floating_point() else idxs.long()
    return boxes, scores, idxs.contiguous()


def _as_floats(name: str, values: Tensor) -> Tensor:
    if isinstance(values, Tensor) and values.dtype in FLOATS:
        return values
    if isinstance(values, Tensor) and values.is_quantized:
        # One scale and offset change neither order nor overlap, and the integers are free of rounding.
        return values.int_repr().float() if values.qscheme() == torch.per_tensor_affine else values.dequantize()
    check_float_tensor(name, values)
    return values


def _check_one_per_box(name: str, values: Tensor, count: int, boxes: Tensor) -> None:
    if values.shape != (count,):
        raise BoxesError(f"{name} has shape {list(values.shape)}, expected [{count}], one for each box")
    if values.device != boxes.device:
        raise BoxesError(f"{name} is on {values.device}, expected {boxes.device} like boxes")


def is_among(labels: Tensor, classes: Sequence[int] | None) -> Tensor:
    """Which labels the `classes` option keeps. Does not wait for the labels' device."""
    if classes is None:
        return torch.ones_like(labels, dtype=torch.bool)
    listed = torch.tensor(classes, dtype=torch.int64).to(labels.device, non_blocking=True)
    return (labels.unsqueeze(-1) == listed).any(-1)
