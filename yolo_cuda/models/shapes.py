"""Works out every layer's output shape without running the network, and rejects layers that do not fit together."""

from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple, assert_never

from yolo_cuda.models.layers import (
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
    inputs_of,
)
from yolo_cuda.utils.errors import InputError

MAX_ACTIVATION_ELEMENTS = 2**31


class Shape(NamedTuple):
    channels: int
    height: int
    width: int
    stride: Fraction  # input pixels per cell

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width}"


class LayerError(InputError):
    """A fault in one layer. It carries the index, so that the cfg reader can name the line."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index, self.cause = index, cause

    def __str__(self) -> str:
        return f"layer {self.index} {self.cause}"


def trace_shapes(layers: Sequence[Layer], channels: int, size: tuple[int, int]) -> dict[int, Shape]:
    """The output shape of each layer by index, and of the image under -1."""
    shapes = {-1: Shape(channels, *size, Fraction(1))}
    for index, layer in enumerate(layers):
        sources = inputs_of(layer, index)
        for source in sources:
            if source not in shapes:
                raise LayerError(index, f"reads layer {source}, which does not come before it")
            if source >= 0 and isinstance(layers[source], Yolo):
                raise LayerError(index, f"reads the [yolo] layer {source}, which is not supported")
        shape = _output_shape(layer, index, [shapes[source] for source in sources])
        if min(shape.height, shape.width) < 1:
            raise LayerError(index, f"has a window larger than its {shapes[index - 1]} input")
        if shape.channels * shape.height * shape.width > MAX_ACTIVATION_ELEMENTS:
            raise LayerError(index, f"has a {shape} output, above the limit of {MAX_ACTIVATION_ELEMENTS:,} values")
        shapes[index] = shape
    return shapes


def _output_shape(layer: Layer, index: int, inputs: list[Shape]) -> Shape:
    first, last = inputs[0], inputs[-1]
    if isinstance(layer, Route | Shortcut) and len({(shape.height, shape.width) for shape in inputs}) > 1:
        raise LayerError(index, f"joins outputs of different sizes: {', '.join(map(str, inputs))}")
    match layer:
        case Conv():
            if first.channels % layer.groups or layer.filters % layer.groups:
                cause = f"cannot split {first.channels} inputs and {layer.filters} filters into groups={layer.groups}"
                raise LayerError(index, cause)
            return _slide(first, layer.size, layer.stride, 2 * layer.padding)._replace(channels=layer.filters)
        case MaxPool():
            return _slide(first, layer.size, layer.stride, layer.padding)
        case Upsample(stride=factor):
            return Shape(first.channels, first.height * factor, first.width * factor, first.stride / factor)
        case AvgPool():
            return first._replace(height=1, width=1)
        case Route():
            if any(shape.channels % layer.groups for shape in inputs):
                raise LayerError(index, f"cannot split {', '.join(map(str, inputs))} into groups={layer.groups}")
            return first._replace(channels=sum(shape.channels for shape in inputs) // layer.groups)
        case ScaleChannels():
            if (first.channels, first.height, first.width) != (last.channels, 1, 1):
                raise LayerError(index, f"needs a {last.channels}x1x1 input to scale {last}, but gets {first}")
            return last
        case Shortcut() | Dropout() | Yolo():
            return first
    assert_never(layer)


def _slide(shape: Shape, window: int, stride: int, padding: int) -> Shape:
    height, width = ((side + padding - window) // stride + 1 for side in (shape.height, shape.width))
    return Shape(shape.channels, height, width, shape.stride * stride)
