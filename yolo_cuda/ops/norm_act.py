"""Batch norm or bias, an activation and a residual add in one pass over channels_last activations.

Only `x` and the per-channel values are saved: the backward pass recomputes the rest.
"""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from yolo_cuda.common.checks import FLOATS, check_float_tensor, real_dtype
from yolo_cuda.ops import native
from yolo_cuda.ops.autograd import first_order_only
from yolo_cuda.utils.torch_internals import norm_tensors

Activation = Literal["leaky", "silu", "mish"]
_ACTIVATIONS = get_args(Activation)

_LAYER = "Tensor? weight, Tensor? bias, float epsilon, str activation, float slope"
_FROZEN = "Tensor? mean, Tensor? variance"
_RUNNING = "Tensor(a!)? running_mean, Tensor(b!)? running_variance, Tensor(c!)? batches, float? momentum"
_GRADS = "(Tensor, Tensor, Tensor)"
_LAST = torch.channels_last


def _with_pitch(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """The tensor as the kernels read it, and the step between its pixels. A slice of channels is not copied."""
    if tensor is None:
        return None, 0
    if tensor.is_contiguous(memory_format=_LAST):
        return tensor, tensor.shape[1]
    _, channels, height, width = tensor.shape
    pitch = tensor.stride(3)
    if (
        pitch > channels
        and tensor.stride() == (height * width * pitch, 1, width * pitch, pitch)
        and not tensor.is_neg()
    ):
        return tensor, pitch
    return tensor.contiguous(memory_format=_LAST), channels


def _empty_output(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x, memory_format=_LAST)


def _empty_grads(x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    """An absent parameter's has no elements, since an operator cannot return None."""
    return (
        _empty_output(x),
        x.new_empty((0,)) if weight is None else torch.empty_like(weight),
        x.new_empty((0,)) if bias is None else torch.empty_like(bias),
    )


@native.operator(
    f"batch_norm_act(Tensor x, {_LAYER}, Tensor? residual, {_RUNNING}, Tensor(d!) statistics) -> Tensor", _empty_output
)
def _batch_norm_act(x: Tensor, *arguments: Any) -> Tensor:
    """Fills `statistics`, `[2, C]`, with the batch's means and variances."""
    output, x = _empty_output(x), x.contiguous(memory_format=_LAST)
    native.lib.batch_norm_act(native.where(x), x, *arguments[:5], *_with_pitch(arguments[5]), *arguments[6:], output)
    increment_version([tensor for tensor in arguments[6:9] if tensor is not None])
    return output


@native.operator(f"norm_act(Tensor x, {_LAYER}, {_FROZEN}, Tensor? residual) -> Tensor", _empty_output)
def _norm_act(x: Tensor, *arguments: Any) -> Tensor:
    output, x = _empty_output(x), x.contiguous(memory_format=_LAST)
    native.lib.norm_act(native.where(x), x, *arguments[:-1], *_with_pitch(arguments[-1]), output)
    return output


@native.operator(
    "bias_act_(Tensor(a!) x, Tensor bias, str activation, float slope, Tensor? residual) -> ()", lambda *_: None
)
def _bias_act_(x: Tensor, bias: Tensor, activation: str, slope: float, residual: Tensor | None) -> None:
    packed = x.contiguous(memory_format=_LAST).resolve_neg()
    layer = (None, bias, 0.0, activation, slope, None, None)
    native.lib.norm_act(native.where(x), packed, *layer, *_with_pitch(residual), packed)
    if packed is not x:
        x.detach().copy_(packed)
    increment_version(x)


@native.operator(
    f"batch_norm_act_backward(Tensor x, {_LAYER}, Tensor statistics, Tensor upstream) -> {_GRADS}", _empty_grads
)
def _batch_norm_act_backward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    grads, x = _empty_grads(x, *arguments), x.contiguous(memory_format=_LAST)
    native.lib.batch_norm_act_backward(native.where(x), x, *arguments[:-1], *_with_pitch(arguments[-1]), *grads)
    return grads


@native.operator(f"norm_act_backward(Tensor x, {_LAYER}, {_FROZEN}, Tensor upstream) -> {_GRADS}", _empty_grads)
def _norm_act_backward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    grads, x = _empty_grads(x, *arguments), x.contiguous(memory_format=_LAST)
    native.lib.norm_act_backward(native.where(x), x, *arguments[:-1], *_with_pitch(arguments[-1]), *grads)
    return grads


def _backward(operator: Any, ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    """The gradients of x, weight, bias, the residual and the other arguments."""
    x, weight, bias, *statistics = ctx.saved_tensors
    x_grad, weight_grad, bias_grad = operator(x, weight, bias, *ctx.options, *statistics, upstream)
    grads = (x_grad, None if weight is None else weight_grad, None if bias is None else bias_grad)
    return *first_order_only(grads, upstream, x, weight, bias), upstream if ctx.needs_input_grad[3] else None, None


class _BatchNormAct(torch.autograd.Function):
    """Each argument of a Function costs host time, so those without a gradient travel as one."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, rest: tuple[Any, ...]
    ) -> Tensor:
        ctx.options = options = rest[:3]
        output = _batch_norm_act(x, weight, bias, *options, residual, *rest[3:])
        ctx.save_for_backward(x, weight, bias, rest[-1])
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(_batch_norm_act_backward, ctx, upstream)


class _NormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, rest: tuple[Any, ...]
    ) -> Tensor:
        ctx.options = rest[:3]
        ctx.save_for_backward(x, weight, bias, *rest[3:])
        return _norm_act(x, weight, bias, *rest, residual)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _backward(_norm_act_backward, ctx, upstream)


@_batch_norm_act.with_gradient
def _with_batch_statistics(x: Tensor, *arguments: Any) -> Tensor:
    return _BatchNormAct.apply(x, arguments[0], arguments[1], arguments[5], arguments[2:5] + arguments[6:])


@_norm_act.with_gradient
def _with_frozen_statistics(x: Tensor, *arguments: Any) -> Tensor:
    return _NormAct.apply(x, arguments[0], arguments[1], arguments[7], arguments[2:7])


@_bias_act_.with_gradient
def _in_place(x: Tensor, bias: Tensor, activation: str, slope: float, residual: Tensor | None) -> None:
    """Reached only from a graph that was recorded without gradients."""
    if _needs_gradient(x, bias, residual):
        raise RuntimeError("bias_act_ was recorded in place and has no gradient; record it on inputs that require one")
    with torch.no_grad():
        _bias_act_(x, bias, activation, slope, residual)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors)


def _check(x: Tensor, activation: str, residual: Tensor | None, *per_channel: Tensor | None) -> None:
    if not isinstance(x, Tensor) or x.dtype not in FLOATS:
        check_float_tensor("x", x)
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be one of {_ACTIVATIONS}, got {activation!r}")
    shape, device = x.shape, x.device
    if len(shape) != 4:
        raise ValueError(f"x has shape {list(shape)}, expected [B, C, H, W]")
    if residual is not None and (residual.shape != shape or residual.dtype != x.dtype or residual.device != device):
        raise ValueError(
            f"residual is {residual.dtype} {list(residual.shape)} on {residual.device}, "
            f"expected {x.dtype} {list(shape)} on {device} like x"
        )
    channels = (shape[1],)
    for values in per_channel:
        if values is not None and (values.shape != channels or values.device != device or not values.is_contiguous()):
            raise ValueError(
                f"a parameter is {list(values.shape)} on {values.device}, expected contiguous [{shape[1]}] on {device}"
            )


def batch_norm_act(
    x: Tensor,
    norm: nn.BatchNorm2d,
    slope: float = 0.1,
    residual: Tensor | None = None,
    activation: Activation = "leaky",
) -> Tensor:
    """`activation(norm(x)) + residual` in one pass. Differentiable.

    Args:
        x: `[B, C, H, W]`. Any layout but channels_last is copied first.
        norm: Gives the parameters and the mode. Its running statistics are updated as by `norm(x)`.
        slope: Of "leaky" below zero: 0 is ReLU, and 1 no activation.
        residual: Like `x`, added last.
        activation: "leaky", "silu" or "mish".

    Returns:
        A channels_last tensor of `x`'s shape and dtype.
    """
    if not isinstance(norm, nn.BatchNorm2d):
        raise TypeError(f"norm must be a BatchNorm2d, got {type(norm).__name__}")
    weight, bias, mean, variance, batches = norm_tensors(norm)
    _check(x, activation, residual, mean, variance, weight, bias)
    layer = (x.contiguous(memory_format=_LAST), weight, bias, norm.eps, activation, float(slope))
    if not (norm.training or mean is None) or (count := x.numel()) == 0:
        return _with_frozen_statistics(*layer, mean, variance, residual)
    if count == (channels := x.shape[1]):
        raise ValueError(f"batch statistics need more than one value for each channel, got x of {list(x.shape)}")
    running = (mean, variance, batches) if norm.track_running_stats else (None, None, None)
    statistics = torch.empty(2, channels, dtype=real_dtype(x.dtype), device=x.device)
    return _with_batch_statistics(*layer, residual, *running, norm.momentum, statistics)


def bias_act_(
    x: Tensor, bias: Tensor, slope: float = 0.1, residual: Tensor | None = None, activation: Activation = "leaky"
) -> Tensor:
    """`activation(x + bias) + residual` in one pass, for convolutions whose batch norm has been folded.

    Args:
        x: `[B, C, H, W]`, quickest in channels_last.
        bias: `[C]`.
        slope: Of "leaky" below zero: 0 is ReLU, and 1 no activation.
        residual: Like `x`, added last.
        activation: "leaky", "silu" or "mish".

    Returns:
        `x`, overwritten; or a new tensor if a gradient is needed.
    """
    _check(x, activation, residual, bias)
    if _needs_gradient(x, bias, residual):
        return _with_frozen_statistics(x, None, bias, 0.0, activation, float(slope), None, None, residual)
    _bias_act_(x, bias, activation, float(slope), residual)
    return x
