"""The fused task-aligned loss of ultralytics' anchor-free models."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.task_aligned import (
    TaskAlignedLossBase,
    TaskAlignedRecipe,
    TaskAlignedResult,
    check_inputs,
    prepare_class_weights,
)
from yolo_cuda.ops import native
from yolo_cuda.ops.autograd import first_order_only
from yolo_cuda.ops.loss import prepare_targets

_INPUTS = "Tensor boxes, Tensor scores, Tensor targets, Tensor? class_weights, SymInt[] size, TaskAlignedRecipe recipe"
_STATE = "Tensor assigned, Tensor target_scores, Tensor decoded, Tensor normaliser"


def _empty_results(boxes: Tensor, scores: Tensor, targets: Tensor, *_: Any) -> tuple[Tensor, ...]:
    (batch, _classes, cells), new = scores.shape, targets.new_empty
    state = new((batch, cells), dtype=torch.int64), new((batch, cells)), new((batch, 2, 4, cells)), new(())
    return new((3,)), new((3,)), *state


def _empty_grads(boxes: Tensor, scores: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(boxes), torch.empty_like(scores)


@native.operator(f"task_aligned_loss({_INPUTS}) -> (Tensor parts, Tensor weighted_parts, {_STATE})", _empty_results)
def _loss(
    boxes: Tensor,
    scores: Tensor,
    targets: Tensor,
    class_weights: Tensor | None,
    size: Sequence[int],
    recipe: TaskAlignedRecipe,
) -> tuple[Tensor, ...]:
    results = _empty_results(boxes, scores, targets)
    inputs = (boxes, scores, targets, class_weights, size, recipe.grids(*size), recipe)
    native.lib.task_aligned_loss(native.where(targets), *inputs, *results)
    return results


@native.operator(
    f"task_aligned_loss_backward({_INPUTS}, Tensor? parts_grad, Tensor? weighted_parts_grad, {_STATE})"
    " -> (Tensor boxes_grad, Tensor scores_grad)",
    _empty_grads,
)
def _loss_backward(
    boxes: Tensor,
    scores: Tensor,
    targets: Tensor,
    class_weights: Tensor | None,
    size: Sequence[int],
    recipe: TaskAlignedRecipe,
    parts_grad: Tensor | None,
    weighted_parts_grad: Tensor | None,
    *state: Tensor,
) -> tuple[Tensor, Tensor]:
    grads = _empty_grads(boxes, scores)
    inputs = (boxes, scores, targets, class_weights, size, recipe.grids(*size), recipe)
    native.lib.task_aligned_loss_backward(
        native.where(targets), *inputs, parts_grad, weighted_parts_grad, *state, *grads
    )
    return grads


class _TaskAlignedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        boxes: Tensor,
        scores: Tensor,
        targets: Tensor,
        class_weights: Tensor | None,
        size: Sequence[int],
        recipe: TaskAlignedRecipe,
    ) -> tuple[Tensor, ...]:
        results = _loss(boxes, scores, targets, class_weights, size, recipe)
        ctx.size, ctx.recipe = size, recipe
        ctx.save_for_backward(boxes, scores, targets, class_weights, *results[2:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*results[2:])
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        boxes, scores, targets, class_weights, *state = ctx.saved_tensors
        grads = _loss_backward(
            boxes, scores, targets, class_weights, ctx.size, ctx.recipe, upstream[0], upstream[1], *state
        )
        return *first_order_only(grads, *upstream[:2], boxes, scores), None, None, None, None


@_loss.with_gradient
def _differentiable_loss(
    boxes: Tensor,
    scores: Tensor,
    targets: Tensor,
    class_weights: Tensor | None,
    size: Sequence[int],
    recipe: TaskAlignedRecipe,
) -> tuple[Tensor, ...]:
    return _TaskAlignedLoss.apply(boxes, scores, targets, class_weights, size, recipe)


def task_aligned_loss(
    boxes: Tensor,
    scores: Tensor,
    targets: Tensor,
    image_size: Sequence[int],
    recipe: TaskAlignedRecipe,
    class_weights: Tensor | None,
) -> tuple[Tensor, ...]:
    """`TaskAlignedLoss` as a function, in the form that the ultralytics adapter needs.

    Args:
        boxes: As for `TaskAlignedLoss`.
        scores: As for `TaskAlignedLoss`.
        targets: As for `TaskAlignedLoss`.
        image_size: As for `TaskAlignedLoss`.
        recipe: The options.
        class_weights: One for each class, or None.

    Returns:
        Box, cls and dfl as a `[3]` tensor, the same times their weights, then `assigned` and `target_scores`.
    """
    check_inputs(boxes, scores, image_size, recipe)
    targets = prepare_targets(targets, scores, scores.shape[1])
    class_weights = prepare_class_weights(class_weights, scores)
    return _differentiable_loss(boxes, scores, targets, class_weights, list(image_size), recipe)[:4]


class TaskAlignedLoss(TaskAlignedLossBase):
    """The loss of ultralytics' anchor-free models: task-aligned assignment, CIoU, classes and distribution focal loss.

    The options are plain attributes, which may be changed between calls.

    Args:
        strides: The input pixels to a cell, for each of one to five heads, in the order of the cells.
        topk: How many of its candidates a box takes.
        second_topk: How many matches a box keeps once contested cells are settled. None keeps all.
        alpha: The exponent of the class probability in a candidate's rank.
        beta: The exponent of its CIoU.
        epsilon: Added to a box's highest rank before the target scores are divided by it.
        widen_below: A side shorter than this many pixels is widened to find candidates. The default is `widen_to`,
            and 0 widens nothing.
        widen_to: The pixels that it is widened to. The default is the second stride.
        class_weights: A factor of each class's cross-entropy.
        box_weight: The factor of `box` in `total`.
        cls_weight: The factor of `cls` in `total`.
        dfl_weight: The factor of `dfl` in `total`.
    """

    def forward(self, boxes: Tensor, scores: Tensor, targets: Tensor, image_size: Sequence[int]) -> TaskAlignedResult:
        """Computes the loss, without a host sync.

        Args:
            boxes: `[B, 4*R, N]` logits of R bins for the left, top, right and bottom distance, with any strides. The N
                cells run by head, line and column. Where R is 1 they are the distances themselves, in strides.
            scores: `[B, C, N]` class logits, with any strides.
            targets: `[T, 6]` rows of image index, class, and cx, cy, w, h as fractions of the input size, on the CPU or
                the scores' device. A bad row raises ValueError on the CPU, and makes the loss NaN on a GPU.
            image_size: The input's height and width in pixels.

        Returns:
            The total and its three unweighted parts, each divided by the sum of the batch's target scores, and the
            assignment, through which no gradient flows.
        """
        parts, weighted, assigned, target_scores = task_aligned_loss(
            boxes, scores, targets, image_size, self._recipe(), self.class_weights
        )
        return TaskAlignedResult(weighted.sum(), parts[0], parts[1], parts[2], assigned, target_scores)
