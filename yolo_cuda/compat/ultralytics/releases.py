"""Finds which form of the loss an installed ultralytics has, by trying each. Version numbers would go stale."""

import math
from collections.abc import Callable
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any, get_args

import torch
from torch import Tensor

from yolo_cuda.compat.comparison import comparing, copy_on_cpu, example_targets, loss_and_gradients, same
from yolo_cuda.compat.ultralytics.fused_loss import FusedLoss, Returns, SmallBoxes


def example_criterion(loss_class: type) -> Any:
    """An instance for a model of three classes, of which it gets only what it reads."""
    with comparing():
        head = SimpleNamespace(stride=torch.tensor([8.0, 16.0, 32.0]), nc=3, reg_max=16)
        gains = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
        return loss_class(SimpleNamespace(model=[head], args=gains, parameters=lambda: iter([head.stride])))


def _example(criterion: Any) -> tuple[Any, list[Tensor], dict[str, Tensor]]:
    """Predictions, the tensors in them that have gradients, and a batch."""
    strides, bins = [int(stride) for stride in criterion.stride], criterion.reg_max
    # Where a box has too few candidates, torch.topk fills up with any cells of rank 0. Among this many it takes the
    # first ones, which no box reaches.
    height, width = (math.ceil(cells * strides[0] / max(strides)) * max(strides) for cells in (32, 40))
    heads = [torch.randn(2, 4 * bins + criterion.nc, height // stride, width // stride) for stride in strides]
    for head in heads:
        head[:, : 4 * bins] += 2 - torch.arange(bins).repeat(4)[:, None, None] / 2  # near enough for small boxes
        head[:, 4 * bins :] -= 5 + math.log(criterion.nc)  # or the class loss would drown the other parts
    targets = example_targets(criterion.nc)
    batch = {"batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": targets[:, 2:]}
    if not hasattr(criterion, "parse_output"):
        return heads, [head.requires_grad_() for head in heads], batch
    channels = torch.cat([head.flatten(2) for head in heads], dim=2).requires_grad_()
    return {"boxes": channels[:, : 4 * bins], "scores": channels[:, 4 * bins :], "feats": heads}, [channels], batch


def matching_loss(
    criterion: Any, theirs: Callable[..., Any], ours: Callable[..., Any], gradients: bool = False
) -> FusedLoss | None:
    """The form for which a method of `FusedLoss` gives what a method of an ultralytics loss gives, if there is one.

    Args:
        criterion: An instance of ultralytics' `v8DetectionLoss`. It is not changed.
        theirs: Called with a copy of it, predictions and a batch.
        ours: Called with a `FusedLoss` before those.
        gradients: Whether to compare these too.
    """
    with comparing():
        criterion = copy_on_cpu(criterion)
        preds, inputs, batch = _example(criterion)
        expected = loss_and_gradients(partial(theirs, criterion, preds, batch), inputs, gradients)
        for small_boxes, returns in product(get_args(SmallBoxes), get_args(Returns)):
            if returns == "dict" and not hasattr(criterion, "loss_names"):
                continue
            fused = FusedLoss(tuple(criterion.stride.tolist()), small_boxes, returns)
            if same(loss_and_gradients(partial(ours, fused, criterion, preds, batch), inputs, gradients), expected):
                return fused
    return None
