"""Batch norm or bias, leaky ReLU and a residual add in one pass over channels_last activations."""

from typing import Any

import torch
from torch import Tensor, nn

from yolo_cuda.common.checks import check_float_tensor, real_dtype
from yolo_cuda.ops import native
from yolo_cuda.ops.autograd import first_order_only

_NORM = "Tensor? mean, Tensor? variance, Tensor? weight, Tensor? bias, float epsilon, float slope"


def _channels_last(tensor: Tensor) -> Tensor:
    return tensor.contiguous(memory_format=torch.channels_last)


def _empty_output(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x, memory_format=torch.channels_last)


def _empty_statistics(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    mean = x.new_empty((x.shape[1],), dtype=real_dtype(x.dtype))
    return mean, torch.empty_like(mean)


def _empty_grads(
    x: Tensor, mean: Tensor | None, variance: Tensor | None, weight: Tensor | None, bias: Tensor | None, *_: Any
) -> list[Tensor]:
    return [_empty_output(x), *(torch.empty_like(value) for value in (weight, bias) if value is not None)]


@native.operator(
    "batch_statistics(Tensor x, Tensor(a!)? running_mean, Tensor(b!)? running_variance, Tensor(c!)? batches,"
    " float? momentum) -> (Tensor, Tensor)",
    _empty_statistics,
)
def _batch_statistics(x: Tensor, *running: Any) -> tuple[Tensor, Tensor]:
    statistics = _empty_statistics(x)
    native.lib.batch_statistics(native.where(x), _channels_last(x), *statistics, *running)
    return statistics


@native.operator(f"norm_act(Tensor x, Tensor? residual, {_NORM}) -> Tensor", _empty_output)
def _norm_act(x: Tensor, residual: Tensor | None, *norm: Any) -> Tensor:
    output = _empty_output(x)
    residual = None if residual is None else _channels_last(residual)
    native.lib.norm_act(native.where(x), _channels_last(x), *norm, residual, output)
    return output


@native.operator("bias_act_(Tensor(a!) x, Tensor? residual, Tensor bias, float slope) -> ()", lambda *_: None)
def _bias_act_(x: Tensor, residual: Tensor | None, bias: Tensor, slope: float) -> None:
    packed = _channels_last(x)
    residual = None if residual is None else _channels_last(residual)
    native.lib.norm_act(native.where(x), packed, None, None, None, bias, 0.0, slope, residual, packed)
    if packed is not x:
        x.detach().copy_(packed)


@native.operator(f"norm_act_backward(Tensor x, {_NORM}, Tensor upstream, bool training) -> Tensor[]", _empty_grads)
def _norm_act_backward(x: Tensor, *arguments: Any) -> list[Tensor]:
    mean, variance, weight, bias, epsilon, slope, upstream, training = arguments
    grads = _empty_grads(x, *arguments)
    norm = (_channels_last(x), mean, variance, weight, bias, epsilon, slope)
    native.lib.norm_act_backward(
        native.where(x), *norm, _channels_last(upstream), training, *_spread(grads, weight, bias)
    )
    return grads


def _spread(grads: list[Tensor], weight: Tensor | None, bias: Tensor | None) -> list[Tensor | None]:
    """The gradients of x, weight and bias, with None for an absent parameter."""
    return [grads[0], None if weight is None else grads[1], None if bias is None else grads[-1]]


class _NormAct(torch.autograd.Function):
    """Saves only `x`: the backward pass recomputes the rest."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        mean: Tensor | None,
        variance: Tensor | None,
        epsilon: float,
        slope: float,
        training: bool,
    ) -> Tensor:
        ctx.save_for_backward(x, mean, variance, weight, bias)
        ctx.epsilon, ctx.slope, ctx.training, ctx.has_residual = epsilon, slope, training, residual is not None
        return _norm_act(x, residual, mean, variance, weight, bias, epsilon, slope)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, variance, weight, bias = ctx.saved_tensors
        grads = _norm_act_backward(x, mean, variance, weight, bias, ctx.epsilon, ctx.slope, upstream, ctx.training)
        guarded = first_order_only(_spread(grads, weight, bias), upstream, x, weight, bias)
        return *guarded, upstream if ctx.has_residual else None, None, None, None, None, None


def _check(x: Tensor, residual: Tensor | None, *per_channel: Tensor | None) -> None:
    check_float_tensor("x", x)
    shape, device = x.shape, x.device
    if len(shape) != 4:
        raise ValueError(f"x has shape {list(shape)}, expected [B, C, H, W]")
    if residual is not None and (residual.shape != shape or residual.dtype != x.dtype or residual.device != device):
        raise ValueError(
            f"residual is {residual.dtype} {list(residual.shape)} on {residual.device}, "
            f"expected {x.dtype} {list(shape)} on {device} like x"
        )
    for values in per_channel:
        if values is not None and (
            values.shape != (shape[1],) or values.device != device or not values.is_contiguous()
        ):
            raise ValueError(
                f"a parameter is {list(values.shape)} on {values.device}, expected contiguous [{shape[1]}] on {device}"
            )


def batch_norm_act(x: Tensor, norm: nn.BatchNorm2d, slope: float, residual: Tensor | None = None) -> Tensor:
    """`leaky_relu(norm(x), slope) + residual`, in channels_last. Updates the running statistics as `norm` would."""
    if not isinstance(norm, nn.BatchNorm2d):
        raise TypeError(f"norm must be a BatchNorm2d, got {type(norm).__name__}")
    mean, variance, weight, bias = norm.running_mean, norm.running_var, norm.weight, norm.bias
    _check(x, residual, mean, variance, weight, bias)
    x = _channels_last(x)
    training = norm.training or mean is None
    if training and x.numel() > 0:
        if x.numel() == x.shape[1]:
            raise ValueError(f"batch statistics need more than one value for each channel, got x of {list(x.shape)}")
        running = (mean, variance, norm.num_batches_tracked) if norm.track_running_stats else (None, None, None)
        mean, variance = _batch_statistics(x, *running, norm.momentum)
    return _NormAct.apply(x, weight, bias, residual, mean, variance, norm.eps, float(slope), training)


def bias_act_(x: Tensor, bias: Tensor, slope: float, residual: Tensor | None = None) -> Tensor:
    """Returns `leaky_relu(x + bias, slope) + residual`, written over `x` unless a gradient is needed."""
    _check(x, residual, bias)
    if torch.is_grad_enabled() and any(value is not None and value.requires_grad for value in (x, bias, residual)):
        return _NormAct.apply(x, None, bias, residual, None, None, 0.0, float(slope), False)
    _bias_act_(x, residual, bias, float(slope))
    return x
