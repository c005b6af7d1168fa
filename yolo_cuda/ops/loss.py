"""The fused losses. One operator runs both recipes: `anchors` is None for YoloLoss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import check_heads, check_predictions, check_target_shape, check_target_values, real_dtype
from yolo_cuda.common.loss_options import BOX_LOSSES, RatioRecipe, YoloLossBase
from yolo_cuda.common.results import Loss
from yolo_cuda.common.spec import MAX_HEADS
from yolo_cuda.ops import native
from yolo_cuda.ops.autograd import first_order_only
from yolo_cuda.ops.decoding import count_rows, empty_grads

_INPUTS = "Tensor[] heads, Tensor targets, Tensor? anchors, str spec, float[] options"


def _empty_targets(targets: Tensor, batch: int, classes: int, device: torch.device) -> Tensor:
    return targets.new_empty(targets.shape, device=device)


@native.operator("send_targets(Tensor targets, SymInt batch, int classes, Device device) -> Tensor", _empty_targets)
def _send_targets(targets: Tensor, batch: int, classes: int, device: torch.device) -> Tensor:
    # The copy is not pinned, so the caller may reuse its tensor at once although nothing waits for the GPU.
    copy = targets.clone(memory_format=torch.contiguous_format)
    if native.lib.first_bad_target(copy, batch, classes) >= 0:
        check_target_values(copy, batch, classes)
    return copy.to(device, non_blocking=True)


def _prepare_targets(targets: Tensor, head: Tensor, classes: int) -> Tensor:
    check_target_shape(targets, head.device)
    real = real_dtype(head.dtype)
    if targets.requires_grad or targets.dtype is not real:
        targets = targets.detach().to(real)
    return _send_targets(targets, head.shape[0], classes, head.device) if targets.is_cpu else targets.contiguous()


def _empty_results(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor | None, literal: str, options: Sequence[float]
) -> list[Tensor]:
    """The state, whose layout is LossState's, then the results."""
    batch, new = heads[0].shape[0], targets.new_empty
    slots = batch * count_rows(heads, native.parse_spec(literal))
    entries = targets.shape[0] * (1 if anchors is None else anchors.numel() // 2 * int(options[0]))
    size = slots * (targets.element_size() // 4 + 1) + 2 + MAX_HEADS + 2 * batch + 2 * entries
    state = new((size,), dtype=torch.int32)
    # Separate tensors rather than views of one, which autograd would not let callers scale in place.
    if anchors is None:
        return [state, new(()), new(()), new(()), new(())]
    return [state, new((1,)), new((4 + len(heads),))]


@native.operator(f"loss({_INPUTS}) -> Tensor[]", _empty_results)
def _loss(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor | None, literal: str, options: Sequence[float]
) -> list[Tensor]:
    results = _empty_results(heads, targets, anchors, literal, options)
    state, spec = results[0], native.kernel_spec(literal)
    losses, report = (results[1:], None) if anchors is None else ((None, None, None, results[1]), results[2])
    native.lib.loss(
        native.where(state), spec, heads, targets, anchors, options, state, state.numel(), losses, report, ()
    )
    return results


@native.operator(f"loss_backward({_INPUTS}, Tensor state, Tensor?[] upstream) -> Tensor[]", empty_grads)
def _loss_backward(
    heads: Sequence[Tensor],
    targets: Tensor,
    anchors: Tensor | None,
    literal: str,
    options: Sequence[float],
    state: Tensor,
    upstream: Sequence[Tensor | None],
) -> list[Tensor]:
    grads, spec = empty_grads(heads), native.kernel_spec(literal)
    native.lib.loss(
        native.where(state), spec, heads, targets, anchors, options, state, state.numel(), upstream, None, grads
    )
    return grads


class _Loss(torch.autograd.Function):
    """Returns box, obj, cls and total or, with `anchors`, the total and a report."""

    @staticmethod
    def forward(
        ctx: Any, literal: str, options: list[float], targets: Tensor, anchors: Tensor | None, *heads: Tensor
    ) -> tuple[Tensor, ...]:
        state, *results = _loss(heads, targets, anchors, literal, options)
        ctx.literal, ctx.options = literal, options
        ctx.save_for_backward(state, targets, anchors, *heads)
        ctx.set_materialize_grads(False)
        if anchors is not None:
            ctx.mark_non_differentiable(results[1])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        state, targets, anchors, *heads = ctx.saved_tensors
        if anchors is not None:
            upstream = (None, None, None, upstream[0])
        grads = _loss_backward(heads, targets, anchors, ctx.literal, ctx.options, state, upstream)
        return None, None, None, None, *first_order_only(grads, *upstream, *heads)


class YoloLoss(YoloLossBase):
    """The YOLOv3 loss from raw heads: assignment, box loss, focal objectness with the ignore mask, and classes."""

    def forward(self, heads: Sequence[Tensor], targets: Tensor) -> Loss:
        """`targets` is `[T, 6]`: image index, class, then cx, cy, w, h as fractions of the input size."""
        spec = self.spec
        check_heads(heads, spec)
        targets = _prepare_targets(targets, heads[0], spec.num_classes)
        options = [  # BestAnchorRecipe::Options
            self.ignore_thresh,
            float(self.ignore_scope == "image"),
            self.focal_gamma,
            *self._alphas(),
            float(BOX_LOSSES.index(self.box_loss)),
            self.label_smoothing,
            self.box_weight,
            self.obj_weight,
            self.cls_weight,
        ]
        box, obj, cls, total = _Loss.apply(spec.literal, options, targets, None, *heads)
        return Loss(total, box, obj, cls)


def _cell_spec(heads: int, anchors: int, num_classes: int, recipe: RatioRecipe) -> str:
    """The literal of a spec with unit anchors and strides, spelt out because torch.compile cannot build a HeadSpec."""
    head = "[" + "(1, 1)," * anchors + "],"
    return f"[{head * heads}], [{'1,' * heads}], {num_classes}, {recipe.scale_xy}, '{recipe.wh}'"


def ratio_loss(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor, num_classes: int, recipe: RatioRecipe
) -> tuple[Tensor, Tensor]:
    """The total, `[1]`, and a report without gradient: box, obj, cls, total, then each head's mean objectness loss.

    `anchors` is `[heads, A, 2]` in cells. It stays a tensor, because reading it would sync.
    """
    check_predictions(heads, anchors, num_classes)
    literal = _cell_spec(len(heads), int(anchors.shape[1]), num_classes, recipe)
    targets = _prepare_targets(targets, heads[0], num_classes)
    options = [  # RatioRecipe::Options
        5.0 if recipe.neighbours else 1.0,
        recipe.ratio_limit,
        recipe.epsilon,
        recipe.iou_share,
        float(recipe.best_iou_wins),
        recipe.focal_gamma,
        recipe.obj_positive_weight,
        recipe.cls_positive_weight,
        recipe.positive_target,
        recipe.negative_target,
        recipe.box_gain,
        recipe.obj_gain,
        recipe.cls_gain,
        recipe.total_gain,
        *recipe.balance[: len(heads)],
        *[0.0] * (MAX_HEADS - len(heads)),
    ]
    return _Loss.apply(literal, options, targets, anchors.to(targets.device, torch.float32).contiguous(), *heads)
