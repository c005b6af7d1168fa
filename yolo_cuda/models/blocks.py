"""The module that runs each kind of layer. It is called with the outputs that `inputs_of` lists."""

import math
from collections.abc import Callable
from functools import partial
from typing import assert_never

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolo_cuda.models.casting import ConvParameters
from yolo_cuda.models.layers import (
    BATCH_NORM_EPS,
    SLOPES,
    AvgPool,
    Conv,
    Dropout,
    Layer,
    MaxPool,
    Route,
    ScaleChannels,
    Shortcut,
    Upsample,
    Yolo,
)
from yolo_cuda.ops.norm_act import Activation, batch_norm_act, bias_act_
from yolo_cuda.utils.torch_internals import in_func_transform

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "linear": nn.Identity,
    "leaky": partial(nn.LeakyReLU, SLOPES["leaky"], inplace=True),
    "relu": partial(nn.ReLU, inplace=True),
    "mish": nn.Mish,
    "logistic": nn.Sigmoid,
    "swish": nn.SiLU,
}
_FUSED: dict[str, tuple[Activation, float]] = {
    **{name: ("leaky", slope) for name, slope in SLOPES.items()},
    "mish": ("mish", 0.0),
    "swish": ("silu", 0.0),
}


def runs_fused(x: Tensor) -> bool:
    """Whether our kernels take `x`. Tracers, compilers, torch.func and other devices get stock layers instead."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and (x.is_cuda or x.is_cpu)
        and not torch.jit.is_tracing()
        and not in_func_transform()
    )


class ConvBlock(nn.Module):
    """`activation(norm(conv(x))) + residual`, with all that follows the convolution fused into one pass."""

    def __init__(self, layer: Conv, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(
            channels, layer.filters, layer.size, layer.stride, layer.padding, 1, layer.groups, not layer.batch_norm
        )
        self.norm = nn.BatchNorm2d(layer.filters, BATCH_NORM_EPS) if layer.batch_norm else None
        self.activation = _ACTIVATIONS[layer.activation]()
        self.fused = _FUSED.get(layer.activation)

    def forward(self, x: Tensor, residual: Tensor | None = None, cast: ConvParameters | None = None) -> Tensor:
        """`cast` stands in for the convolution's own parameters."""
        conv, norm = self.conv, self.norm
        fused = self.fused if runs_fused(x) else None
        if fused and norm is None and (bias := conv.bias) is not None and not bias.requires_grad:  # folded or frozen
            x = _convolve(conv, x, conv.weight, None)
            return bias_act_(x, bias, fused[1], _cast_like(residual, x), fused[0])
        x = conv(x) if cast is None else _convolve(conv, x, *cast)
        if fused and type(norm) is nn.BatchNorm2d:  # not a SyncBatchNorm that has taken its place
            return batch_norm_act(x, norm, fused[1], _cast_like(residual, x), fused[0])
        x = self.activation(x if norm is None else norm(x))
        return x if residual is None else x + residual


def _convolve(conv: nn.Conv2d, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.conv2d(x, weight, bias, conv.stride, conv.padding, conv.dilation, conv.groups)


def _cast_like(residual: Tensor | None, x: Tensor) -> Tensor | None:
    """Under autocast, the two may differ."""
    return residual if residual is None or residual.dtype == x.dtype else residual.to(x.dtype)


class UpsampleBlock(nn.Upsample):
    def forward(self, x: Tensor) -> Tensor:
        if not (runs_fused(x) and torch.is_autocast_enabled(x.device.type)):
            return super().forward(x).to(x.dtype)
        # CUDA's autocast would repeat the values in float32, and widen the route after this.
        with torch.autocast(x.device.type, enabled=False):
            return super().forward(x)


class ShortcutBlock(nn.Module):
    def __init__(self, layer: Shortcut, missing_channels: int) -> None:
        super().__init__()
        self.missing_channels = missing_channels
        self.activation = _ACTIVATIONS[layer.activation]()

    def forward(self, x: Tensor, source: Tensor) -> Tensor:
        if self.missing_channels > 0:
            source = F.pad(source, (0, 0, 0, 0, 0, self.missing_channels))
        elif self.missing_channels < 0:  # not by negative padding, which OpenCV 4 refuses in an export
            source = source[:, : self.missing_channels]
        return self.activation(x + source)


class ScaleChannelsBlock(nn.Module):
    def __init__(self, layer: ScaleChannels) -> None:
        super().__init__()
        self.activation = _ACTIVATIONS[layer.activation]()

    def forward(self, scales: Tensor, source: Tensor) -> Tensor:
        return self.activation(source * scales)


class RouteBlock(nn.Module):
    def __init__(self, layer: Route) -> None:
        super().__init__()
        self.groups, self.group_id = layer.groups, layer.group_id

    def forward(self, *sources: Tensor) -> Tensor:
        if self.groups > 1:
            sources = tuple(source.chunk(self.groups, 1)[self.group_id] for source in sources)
        return torch.cat(sources, 1) if len(sources) > 1 else sources[0]


class MaxPoolBlock(nn.Module):
    def __init__(self, layer: MaxPool) -> None:
        super().__init__()
        self.size, self.stride, self.margins = layer.size, layer.stride, layer.margins

    def forward(self, x: Tensor) -> Tensor:
        before, after = self.margins
        if before == after and before <= self.size // 2:
            return F.max_pool2d(x, self.size, self.stride, before)
        if (self.size, self.stride, before, after) == (2, 2, 0, 1):  # the same windows without a padded copy
            return F.max_pool2d(x, 2, 2, ceil_mode=True)
        return F.max_pool2d(F.pad(x, self.margins * 2, value=-math.inf), self.size, self.stride)


def make_block(layer: Layer, channels: list[int]) -> nn.Module:
    """`channels` holds the channel count of each input."""
    match layer:
        case Conv():
            return ConvBlock(layer, channels[0])
        case Shortcut():
            return ShortcutBlock(layer, channels[0] - channels[1])
        case ScaleChannels():
            return ScaleChannelsBlock(layer)
        case Route():
            return RouteBlock(layer)
        case MaxPool():
            return MaxPoolBlock(layer)
        case Upsample():
            return UpsampleBlock(scale_factor=layer.stride)
        case Dropout():
            return nn.Dropout(layer.probability)
        case AvgPool():
            return nn.AdaptiveAvgPool2d(1)
        case Yolo():
            return nn.Identity()
        case _:
            assert_never(layer)
