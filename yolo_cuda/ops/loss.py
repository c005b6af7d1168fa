"""The fused losses of heads with anchors: YoloLoss, and the ratio loss of the yolov5 and pytorchyolo adapters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import check_heads, check_predictions, check_target_shape, check_target_values, real_dtype
from yolo_cuda.common.loss_options import BestAnchorRecipe, RatioRecipe, YoloLossBase
from yolo_cuda.common.results import Loss
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.ops import native
from yolo_cuda.ops.autograd import first_order_only
from yolo_cuda.ops.decoding import count_rows, empty_grads


def _empty_targets(targets: Tensor, head: Tensor, num_classes: int) -> Tensor:
    return targets.new_empty(targets.shape, device=head.device)


@native.operator("send_targets(Tensor targets, Tensor head, int num_classes) -> Tensor", _empty_targets)
def _send_targets(targets: Tensor, head: Tensor, num_classes: int) -> Tensor:
    # The copy is not pinned, so the caller may reuse its tensor at once although nothing waits for the GPU.
    copy, batch = targets.clone(memory_format=torch.contiguous_format), head.shape[0]
    if native.lib.first_bad_target(copy, batch, num_classes) >= 0:
        check_target_values(copy, batch, num_classes)
    return copy if head.is_cpu else copy.to(head.device, non_blocking=True)


def prepare_targets(targets: Tensor, head: Tensor, num_classes: int) -> Tensor:
    """Targets as the kernels take them: contiguous, on the head's device, and checked if they were on the CPU."""
    check_target_shape(targets, head.device)
    real = real_dtype(head.dtype)
    if targets.requires_grad or targets.dtype is not real:
        targets = targets.detach().to(real)
    return _send_targets(targets, head, num_classes) if targets.is_cpu else targets.contiguous()


_YOLO_INPUTS = "Tensor[] heads, Tensor targets, HeadSpec spec, BestAnchorRecipe recipe"


def _empty_yolo_results(
    heads: Sequence[Tensor], targets: Tensor, spec: HeadSpec, recipe: BestAnchorRecipe
) -> tuple[Tensor, ...]:
    rows, anchors = count_rows(heads, spec), sum(map(len, spec.anchors))
    size = native.lib.yolo_loss_state_size(
        heads[0].shape[0], rows, targets.shape[0], targets.element_size(), anchors, recipe.anchor_thresh
    )
    # Separate tensors rather than views of one, which autograd would not let callers scale in place.
    total, like = targets.new_empty(()), torch.empty_like
    return total, like(total), like(total), like(total), targets.new_empty((size,), dtype=torch.int32)


@native.operator(
    f"yolo_loss({_YOLO_INPUTS}) -> (Tensor total, Tensor box, Tensor obj, Tensor cls, Tensor state)",
    _empty_yolo_results,
)
def _yolo_loss(
    heads: Sequence[Tensor], targets: Tensor, spec: HeadSpec, recipe: BestAnchorRecipe
) -> tuple[Tensor, ...]:
    results = _empty_yolo_results(heads, targets, spec, recipe)
    native.lib.yolo_loss(native.where(targets), native.kernel_spec(spec), heads, targets, recipe, *results)
    return results


@native.operator(
    f"yolo_loss_backward({_YOLO_INPUTS}, Tensor? total_grad, Tensor? box_grad, Tensor? obj_grad, Tensor? cls_grad,"
    " Tensor state) -> Tensor[]",
    empty_grads,
)
def _yolo_loss_backward(
    heads: Sequence[Tensor],
    targets: Tensor,
    spec: HeadSpec,
    recipe: BestAnchorRecipe,
    total_grad: Tensor | None,
    box_grad: Tensor | None,
    obj_grad: Tensor | None,
    cls_grad: Tensor | None,
    state: Tensor,
) -> list[Tensor]:
    grads, inputs = empty_grads(heads), (native.kernel_spec(spec), heads, targets, recipe)
    native.lib.yolo_loss_backward(native.where(state), *inputs, total_grad, box_grad, obj_grad, cls_grad, state, grads)
    return grads


class _YoloLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, targets: Tensor, spec: HeadSpec, recipe: BestAnchorRecipe, *heads: Tensor
    ) -> tuple[Tensor, ...]:
        results = _yolo_loss(heads, targets, spec, recipe)
        ctx.spec, ctx.recipe = spec, recipe
        ctx.save_for_backward(results[-1], targets, *heads)
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        state, targets, *heads = ctx.saved_tensors
        total, box, obj, cls, _ = upstream
        grads = _yolo_loss_backward(heads, targets, ctx.spec, ctx.recipe, total, box, obj, cls, state)
        return None, None, None, *first_order_only(grads, *upstream, *heads)


@_yolo_loss.with_gradient
def _differentiable_yolo_loss(
    heads: Sequence[Tensor], targets: Tensor, spec: HeadSpec, recipe: BestAnchorRecipe
) -> tuple[Tensor, ...]:
    return _YoloLoss.apply(targets, spec, recipe, *heads)


class YoloLoss(YoloLossBase):
    """The YOLOv3 loss from raw heads: assignment, box loss, focal objectness with the ignore mask, and classes.

    The options are plain attributes, which may be changed between calls.

    Args:
        spec: What the heads mean.
        anchor_thresh: Besides its best anchor, a box goes to each whose width and height have a higher IoU than this
            with its own.
        ignore_thresh: An anchor that owns no box has no objectness loss if its prediction has this IoU with a box.
        ignore_scope: The boxes that count for that: those whose best anchor is in the same "head", or all of the
            "image".
        focal_gamma: The exponent of the objectness loss's focal factor. 0 gives plain cross-entropy.
        focal_alpha: The objectness weight of owned anchors, with 1 - `focal_alpha` for the others. None is 1 for all.
        box_loss: "giou", "iou", "diou", "ciou" or "mse".
        label_smoothing: ε in the class target `y * (1 - ε) + ε / C`.
        box_weight: The factor of `box` in `total`.
        obj_weight: The factor of `obj` in `total`.
        cls_weight: The factor of `cls` in `total`.
    """

    def forward(self, heads: Sequence[Tensor], targets: Tensor) -> Loss:
        """Computes the loss, without a host sync.

        Args:
            heads: For each of `spec.strides`, `[B, A*(5+C), gh, gw]` or `[B, A, gh, gw, 5+C]`, with any strides.
            targets: `[T, 6]` rows of image index, class, and cx, cy, w, h as fractions of the input size, on the CPU or
                the heads' device. A bad row raises ValueError on the CPU, and makes the loss NaN on a GPU.

        Returns:
            The total and its three unweighted parts, each summed over the batch and divided by B. All are
            differentiable.
        """
        spec = self.spec
        check_heads(heads, spec)
        targets = prepare_targets(targets, heads[0], spec.num_classes)
        total, box, obj, cls, _ = _differentiable_yolo_loss(heads, targets, spec, self._recipe())
        return Loss(total, box, obj, cls)


_RATIO_INPUTS = "Tensor[] heads, Tensor targets, Tensor anchors, int num_classes, RatioRecipe recipe"


def _empty_ratio_results(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor, num_classes: int, recipe: RatioRecipe
) -> tuple[Tensor, ...]:
    count, per_head, _ = anchors.shape
    batch, cells = heads[0].shape[0], 0
    for head in heads:
        shape = head.shape
        cells += shape[2] * shape[3]
    size = native.lib.ratio_loss_state_size(
        batch, per_head * cells, targets.shape[0], targets.element_size(), count * per_head, recipe.neighbours
    )
    new = targets.new_empty
    return new((1,)), new((4 + len(heads),)), new((size,), dtype=torch.int32)


@native.operator(f"ratio_loss({_RATIO_INPUTS}) -> (Tensor total, Tensor report, Tensor state)", _empty_ratio_results)
def _ratio_loss(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor, num_classes: int, recipe: RatioRecipe
) -> tuple[Tensor, ...]:
    results = _empty_ratio_results(heads, targets, anchors, num_classes, recipe)
    native.lib.ratio_loss(native.where(targets), heads, targets, anchors, num_classes, recipe, *results)
    return results


@native.operator(f"ratio_loss_backward({_RATIO_INPUTS}, Tensor total_grad, Tensor state) -> Tensor[]", empty_grads)
def _ratio_loss_backward(
    heads: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor,
    num_classes: int,
    recipe: RatioRecipe,
    total_grad: Tensor,
    state: Tensor,
) -> list[Tensor]:
    grads, inputs = empty_grads(heads), (heads, targets, anchors, num_classes, recipe)
    native.lib.ratio_loss_backward(native.where(state), *inputs, total_grad, state, grads)
    return grads


class _RatioLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, targets: Tensor, anchors: Tensor, num_classes: int, recipe: RatioRecipe, *heads: Tensor
    ) -> tuple[Tensor, ...]:
        _, report, state = results = _ratio_loss(heads, targets, anchors, num_classes, recipe)
        ctx.num_classes, ctx.recipe = num_classes, recipe
        ctx.save_for_backward(state, targets, anchors, *heads)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(report)
        return results

    @staticmethod
    def backward(ctx: Any, total_grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        state, targets, anchors, *heads = ctx.saved_tensors
        if total_grad is None:
            return (None,) * (4 + len(heads))
        grads = _ratio_loss_backward(heads, targets, anchors, ctx.num_classes, ctx.recipe, total_grad, state)
        return None, None, None, None, *first_order_only(grads, total_grad, *heads)


@_ratio_loss.with_gradient
def _differentiable_ratio_loss(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor, num_classes: int, recipe: RatioRecipe
) -> tuple[Tensor, ...]:
    return _RatioLoss.apply(targets, anchors, num_classes, recipe, *heads)


def ratio_loss(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor, num_classes: int, recipe: RatioRecipe
) -> tuple[Tensor, Tensor]:
    """The loss that matches a box with every anchor of similar width and height.

    Args:
        heads: As for `YoloLoss`, with the same number of anchors in each.
        targets: As for `YoloLoss`.
        anchors: `[heads, A, 2]` widths and heights in cells. They stay a tensor, because reading them would sync.
        num_classes: The class channels of an anchor.
        recipe: The options.

    Returns:
        The total, `[1]`, and a report without gradient: box, obj, cls, total, then each head's mean objectness loss.
    """
    check_predictions(heads, anchors, num_classes, recipe.balance)
    targets = prepare_targets(targets, heads[0], num_classes)
    anchors = anchors.to(targets.device, torch.float32).contiguous()
    total, report, _ = _differentiable_ratio_loss(heads, targets, anchors, num_classes, recipe)
    return total, report
