"""Drop-ins for pytorchyolo (PyTorch-YOLOv3)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import Classes
from yolo_cuda.common.loss_options import RatioRecipe
from yolo_cuda.common.results import strip_padding
from yolo_cuda.common.spec import MAX_HEADS
from yolo_cuda.compat.common import first_prediction, unwrapped
from yolo_cuda.ops.loss import ratio_loss
from yolo_cuda.ops.postprocessing import select_rows

RECIPE = RatioRecipe(
    scale_xy=1.0,
    wh="exp",
    neighbours=False,
    ratio_limit=4.0,
    epsilon=1e-9,
    balance=(1.0,) * MAX_HEADS,
    box_gain=0.05,
    obj_gain=1.0,
    cls_gain=0.5,
)


def compute_loss(predictions: Sequence[Tensor], targets: Tensor, model: Any) -> tuple[Tensor, Tensor]:
    """`utils.loss.compute_loss`. Syncs once, for the parts.

    Args:
        predictions: The raw heads, each `[B, na, gh, gw, 5+nc]` or `[B, na*(5+nc), gh, gw]`.
        targets: `[T, 6]` rows of image index, class, and cx, cy, w, h as fractions of the input size.
        model: A pytorchyolo `Darknet`, whose `yolo_layers` give anchors, strides and the number of classes.

    Returns:
        The loss, `[1]`, and a CPU tensor of box, objectness, class and total.
    """
    layers = unwrapped(model).yolo_layers
    anchors = torch.stack([layer.anchors / layer.stride for layer in layers])
    total, report = ratio_loss(predictions, targets, anchors, layers[0].num_classes, RECIPE)
    return total, report[:4].cpu()


def non_max_suppression(
    prediction: Tensor, conf_thres: float = 0.25, iou_thres: float = 0.45, classes: Classes = None
) -> list[Tensor]:
    """`utils.utils.non_max_suppression`, without its time limit. Syncs once.

    Args:
        prediction: `[B, N, 5+nc]` decoded rows. They are not modified.
        conf_thres: The score, objectness times class probability, that a candidate must exceed.
        iou_thres: A candidate is dropped if its IoU with a kept box of its class is above this.
        classes: The classes to keep, or None for all.

    Returns:
        For each image, a CPU tensor `[n, 6]` of x1, y1, x2, y2, score, class, by falling score.
    """
    rows = first_prediction(prediction, "[B, N, 5+nc]").detach()  # as the original does
    detections = select_rows(rows, rows.shape[2] - 5, conf_thres, iou_thres, classes, multi_label=True)[0].cpu()
    # Padding has class -1, which saves a second copy from the GPU for the counts.
    return strip_padding(detections, (detections[..., 5] >= 0).sum(1).tolist())
