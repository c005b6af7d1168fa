"""Everything about a model except its weights and class names."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

from yolo_cuda.common.spec import MAX_HEADS, HeadSpec
from yolo_cuda.models.layers import Conv, Layer, Yolo
from yolo_cuda.models.shapes import LayerError, Shape, trace_shapes
from yolo_cuda.utils.errors import InputError

MAX_LAYERS = 2_000
MAX_PARAMETERS = 1_000_000_000
MAX_CLASSES = 100_000
MAX_INPUT_SIDE = 8_192

Size = int | tuple[int, int]
Anchors = Iterable[Iterable[Any]]


def as_height_width(size: Size) -> tuple[int, int]:
    """Reads `N` or `(H, W)`."""
    try:
        height, width = map(operator.index, size if isinstance(size, Iterable) else (size, size))
    except (TypeError, ValueError):
        raise InputError(f"size must be a whole number or (height, width), got {size!r}") from None
    if not (0 < height <= MAX_INPUT_SIDE and 0 < width <= MAX_INPUT_SIDE):
        raise InputError(f"size {height}x{width} is outside 1 to {MAX_INPUT_SIDE} pixels a side")
    return height, width


@dataclass(frozen=True)
class Architecture:
    """A checked layer list. `input_size` is (H, W), and `wh` is the size rule of `HeadSpec`."""

    layers: tuple[Layer, ...]
    num_classes: int
    input_size: tuple[int, int] = (416, 416)
    channels: int = 3
    wh: Literal["exp", "square"] = "exp"

    def __post_init__(self) -> None:
        if not 1 <= self.num_classes <= MAX_CLASSES:
            raise InputError(f"the number of classes must be from 1 to {MAX_CLASSES:,}, got {self.num_classes}")
        if not 1 <= len(self.heads) <= MAX_HEADS:
            raise InputError(f"a model needs 1 to {MAX_HEADS} [yolo] layers, but this one has {len(self.heads)}")
        for index, head in self.heads.items():
            self._check_head(index, head)
        if self.num_parameters > MAX_PARAMETERS:
            raise InputError(f"the model has {self.num_parameters:,} parameters, above the limit of {MAX_PARAMETERS:,}")

    def _check_head(self, index: int, head: Yolo) -> None:
        conv, shape = self.layers[index - 1], self.shapes[index]
        if index == 0 or not isinstance(conv, Conv):
            raise LayerError(index, "must follow a [convolutional] layer")
        if conv.filters != (filters := _head_filters(head, self.num_classes)):
            need = f"{len(head.anchors)} anchors and {self.num_classes} classes need filters={filters}"
            raise LayerError(index - 1, f"has filters={conv.filters}, but {need}")
        if (shape.height * shape.stride, shape.width * shape.stride) != self.input_size:
            grid, size = f"{shape.height}x{shape.width}", "x".join(map(str, self.input_size))
            raise LayerError(index, f"has a {grid} grid of stride {shape.stride}, which does not tile the {size} input")

    @cached_property
    def shapes(self) -> dict[int, Shape]:
        """Each layer's output shape at `input_size`, and the image's under -1."""
        return trace_shapes(self.layers, self.channels, self.input_size)

    @cached_property
    def heads(self) -> dict[int, Yolo]:
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Yolo)}

    @cached_property
    def convs(self) -> dict[int, Conv]:
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Conv)}

    @cached_property
    def spec(self) -> HeadSpec:
        anchors = [head.anchors for head in self.heads.values()]
        strides = [self.shapes[index].stride for index in self.heads]
        return HeadSpec(anchors, strides, self.num_classes, [head.scale_xy for head in self.heads.values()], self.wh)

    @cached_property
    def size_step(self) -> int:
        """The number that both sides of an input must be a multiple of."""
        return math.lcm(
            *(shape.stride.numerator for shape in self.shapes.values() if shape.height * shape.width > 1),
            *(self.shapes[index].stride.numerator for index in self.heads),
        )

    @property
    def num_parameters(self) -> int:
        return sum(map(self.parameters_of, self.convs))

    def parameters_of(self, index: int) -> int:
        """The number of trainable values in one layer."""
        if (conv := self.convs.get(index)) is None:
            return 0
        return math.prod(self.kernel_shape(index)) + conv.filters * (2 if conv.batch_norm else 1)

    def kernel_shape(self, index: int) -> tuple[int, int, int, int]:
        conv = self.convs[index]
        return conv.filters, self.shapes[index - 1].channels // conv.groups, conv.size, conv.size

    def check_size(self, size: Size) -> tuple[int, int]:
        """Returns `size` as (H, W) if the network can take it."""
        height, width = as_height_width(size)
        if height % self.size_step or width % self.size_step:
            nearest = "x".join(str(max(1, round(side / self.size_step)) * self.size_step) for side in (height, width))
            raise InputError(f"size {height}x{width} is not a multiple of {self.size_step}; the nearest is {nearest}")
        return height, width

    def adapted(self, num_classes: int | None = None, anchors: Anchors | None = None, size: Size | None = None) -> Self:
        """The same network for another class count, anchors or input size.

        `anchors` holds one list of (w, h) for each head, as in `HeadSpec`, or is one flat list, as `kmeans_anchors`
        returns it, which is dealt out by area with the smallest on the finest head.
        """
        num_classes = self.num_classes if num_classes is None else operator.index(num_classes)
        per_head = self.spec.anchors if anchors is None else self._anchors_per_head(anchors)
        layers = list(self.layers)
        for (index, head), sizes in zip(self.heads.items(), per_head, strict=True):
            layers[index] = head = replace(head, anchors=sizes)
            layers[index - 1] = replace(self.convs[index - 1], filters=_head_filters(head, num_classes))
        input_size = self.input_size if size is None else self.check_size(size)
        return replace(self, layers=tuple(layers), num_classes=num_classes, input_size=input_size)

    def _anchors_per_head(self, anchors: Anchors) -> tuple[tuple[tuple[float, float], ...], ...]:
        rows = [list(row) for row in anchors]
        strides = self.spec.strides
        if all(len(row) == 2 and getattr(row[0], "ndim", isinstance(row[0], Iterable)) == 0 for row in rows):
            count, left_over = divmod(len(rows), len(strides))
            if left_over:
                raise ValueError(f"anchors has {len(rows)} sizes, which {len(strides)} heads cannot share equally")
            rows.sort(key=lambda size: float(size[0]) * float(size[1]))
            finest_first = sorted(range(len(strides)), key=strides.__getitem__)
            rows = [rows[finest_first.index(head) * count :][:count] for head in range(len(strides))]
        return HeadSpec(rows, strides, self.num_classes).anchors


def _head_filters(head: Yolo, num_classes: int) -> int:
    return len(head.anchors) * (5 + num_classes)
