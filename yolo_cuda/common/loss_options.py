"""The options of the losses, shared by the kernels and the reference."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from torch import nn

from yolo_cuda.common.spec import HeadSpec

BoxLoss = Literal["giou", "iou", "diou", "ciou", "mse"]
IgnoreScope = Literal["head", "image"]
BOX_LOSSES = get_args(BoxLoss)


class BestAnchorRecipe(NamedTuple):
    """The options of `YoloLoss` at one call."""

    anchor_thresh: float
    ignore_thresh: float
    ignore_scope: IgnoreScope
    focal_gamma: float
    owned_alpha: float  # the objectness weight of owned anchors
    other_alpha: float
    box_loss: BoxLoss
    label_smoothing: float
    box_weight: float
    obj_weight: float
    cls_weight: float


class YoloLossBase(nn.Module):
    """Holds the options as plain attributes, which may be changed between calls."""

    def __init__(
        self,
        spec: HeadSpec,
        *,
        anchor_thresh: float = 1.0,
        ignore_thresh: float = 0.5,
        ignore_scope: IgnoreScope = "head",
        focal_gamma: float = 2.0,
        focal_alpha: float | None = None,
        box_loss: BoxLoss = "giou",
        label_smoothing: float = 0.0,
        box_weight: float = 1.0,
        obj_weight: float = 1.0,
        cls_weight: float = 1.0,
    ) -> None:
        super().__init__()
        if not isinstance(spec, HeadSpec):
            raise TypeError(f"spec must be a HeadSpec, got {type(spec).__name__}")
        if ignore_scope not in get_args(IgnoreScope):
            raise ValueError(f"ignore_scope must be one of {get_args(IgnoreScope)}, got {ignore_scope!r}")
        if box_loss not in BOX_LOSSES:
            raise ValueError(f"box_loss must be one of {BOX_LOSSES}, got {box_loss!r}")
        self.spec = spec
        self.anchor_thresh = in_range("anchor_thresh", anchor_thresh, 1)
        self.ignore_thresh = in_range("ignore_thresh", ignore_thresh)
        self.ignore_scope = ignore_scope
        self.focal_gamma = in_range("focal_gamma", focal_gamma)
        self.focal_alpha = None if focal_alpha is None else in_range("focal_alpha", focal_alpha, 1)
        self.box_loss = box_loss
        self.label_smoothing = in_range("label_smoothing", label_smoothing, 1)
        self.box_weight = in_range("box_weight", box_weight)
        self.obj_weight = in_range("obj_weight", obj_weight)
        self.cls_weight = in_range("cls_weight", cls_weight)

    def _recipe(self) -> BestAnchorRecipe:
        alpha = self.focal_alpha
        owned_alpha, other_alpha = (1.0, 1.0) if alpha is None else (alpha, 1 - alpha)
        return BestAnchorRecipe(
            self.anchor_thresh,
            self.ignore_thresh,
            self.ignore_scope,
            self.focal_gamma,
            owned_alpha,
            other_alpha,
            self.box_loss,
            self.label_smoothing,
            self.box_weight,
            self.obj_weight,
            self.cls_weight,
        )


def in_range(name: str, value: float, high: float = math.inf) -> float:
    """An option as a float, which must be finite and from 0 to `high`."""
    if not (0 <= value <= high and math.isfinite(value)):
        raise ValueError(f"{name} must be {'finite and at least 0' if high > 1 else 'between 0 and 1'}, got {value}")
    return float(value)


@dataclass(frozen=True)
class RatioRecipe:
    """The loss of ultralytics yolov3 / yolov5 and of pytorchyolo, which matches boxes to anchors by their ratio."""

    scale_xy: float
    wh: Literal["exp", "square"]
    neighbours: bool  # whether a box also matches in the two nearest cells
    ratio_limit: float
    epsilon: float  # added to the denominators of CIoU
    balance: tuple[float, ...]  # the objectness weight of each head
    box_gain: float
    obj_gain: float
    cls_gain: float
    total_gain: float = 1.0
    focal_gamma: float = 0.0
    obj_positive_weight: float = 1.0
    cls_positive_weight: float = 1.0
    positive_target: float = 1.0
    negative_target: float = 0.0
    iou_share: float = 1.0  # the objectness target is 1 - iou_share + iou_share * CIoU
    best_iou_wins: bool = False  # among the matches of one anchor; otherwise the last does
