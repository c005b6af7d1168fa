"""Everything about a model except its weights and class names."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal, Self, get_args

from yolo_cuda.common.spec import MAX_HEADS, HeadSpec
from yolo_cuda.models.layers import Conv, Layer, Yolo
from yolo_cuda.models.shapes import LayerError, Shape, trace_shapes
from yolo_cuda.utils.errors import InputError

MAX_LAYERS = 2_000
MAX_PARAMETERS = 1_000_000_000
MAX_CLASSES = 100_000
MAX_INPUT_SIDE = 8_192
DARKNET_BETA_NMS = 0.6

Size = int | tuple[int, int]
Anchors = Iterable[Iterable[Any]]
Resize = Literal["letterbox", "stretch"]
NmsKind = Literal["default", "greedynms", "diounms"]


def as_height_width(size: Size) -> tuple[int, int]:
    """Reads `N` or `(H, W)`."""
    try:
        height, width = map(operator.index, size if isinstance(size, Iterable) else (size, size))
    except (TypeError, ValueError):
        raise InputError(f"size must be a whole number or (height, width), got {size!r}") from None
    if not (0 < height <= MAX_INPUT_SIDE and 0 < width <= MAX_INPUT_SIDE):
        raise InputError(f"size {height}x{width} is outside 1 to {MAX_INPUT_SIDE} pixels a side")
    return height, width


def check_size(size: Size, step: int) -> tuple[int, int]:
    """Returns `size` as (H, W) if both sides are multiples of `step`."""
    height, width = as_height_width(size)
    if height % step or width % step:
        nearest = "x".join(str(max(1, round(side / step)) * step) for side in (height, width))
        raise InputError(f"size {height}x{width} is not a multiple of {step}; the nearest is {nearest}")
    return height, width


def as_resize(resize: str) -> Resize:
    """Checks the name of a way to fit photos to the input."""
    for known in get_args(Resize):
        if resize == known:
            return known
    raise InputError(f"resize must be {' or '.join(get_args(Resize))}, got {resize!r}")


@dataclass(frozen=True)
class Architecture:
    """A checked layer list, and how photos get into it and boxes out of it.

    Args:
        layers: The layers, numbered as in a Darknet cfg file.
        num_classes: The number of classes of every head.
        input_size: The (H, W) that photos are fitted to.
        channels: 3, or 1 for a network that turns its RGB input grey.
        wh: The size rule of `HeadSpec`.
        resize: "letterbox" keeps a photo's proportions and pads it with grey. "stretch" fills the input.
        nms_kind: Darknet's name for the overlap test of NMS. See `diou_beta`.
        beta_nms: The exponent of the distance term under "diounms".
        flip: Whether training may mirror photos.
    """

    layers: tuple[Layer, ...]
    num_classes: int
    input_size: tuple[int, int] = (416, 416)
    channels: int = 3
    wh: Literal["exp", "square"] = "exp"
    resize: Resize = "letterbox"
    nms_kind: NmsKind = "default"
    beta_nms: float = DARKNET_BETA_NMS
    flip: bool = True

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

    @property
    def diou_beta(self) -> float | None:
        """NMS compares `IoU - (centre distance² / hull diagonal²) ** diou_beta`, or plain IoU where this is None.

        Despite its name, Darknet's "greedynms" subtracts the distance too, with an exponent that cannot be set.
        """
        return {"default": None, "greedynms": DARKNET_BETA_NMS, "diounms": self.beta_nms}[self.nms_kind]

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

    def adapted(
        self,
        num_classes: int | None = None,
        anchors: Anchors | None = None,
        size: Size | None = None,
        resize: str | None = None,
    ) -> Self:
        """The same network with other settings. None keeps a setting.

        Args:
            num_classes: The number of classes.
            anchors: One list of (w, h) for each head, as in `HeadSpec`. Or one flat list, as `kmeans_anchors` returns
                it, which is dealt out by area with the smallest on the finest head. Each head keeps its number of
                anchors if the total is the same, and otherwise all get equally many.
            size: The input size, N or (H, W).
            resize: "letterbox" or "stretch".
        """
        num_classes = self.num_classes if num_classes is None else operator.index(num_classes)
        per_head = self.spec.anchors if anchors is None else self._anchors_per_head(anchors)
        layers = list(self.layers)
        for (index, head), sizes in zip(self.heads.items(), per_head, strict=True):
            layers[index] = head = replace(head, anchors=sizes)
            layers[index - 1] = replace(self.convs[index - 1], filters=_head_filters(head, num_classes))
        input_size = self.input_size if size is None else check_size(size, self.size_step)
        fit = self.resize if resize is None else as_resize(resize)
        return replace(self, layers=tuple(layers), num_classes=num_classes, input_size=input_size, resize=fit)

    def _anchors_per_head(self, anchors: Anchors) -> tuple[tuple[tuple[float, float], ...], ...]:
        rows = [list(row) for row in anchors]
        if all(len(row) == 2 and getattr(row[0], "ndim", isinstance(row[0], Iterable)) == 0 for row in rows):
            rows = _deal_to_heads(rows, self.spec)
        return HeadSpec(rows, self.spec.strides, self.num_classes).anchors


def _deal_to_heads(sizes: list[list[Any]], spec: HeadSpec) -> list[list[Any]]:
    heads = range(len(spec.strides))
    counts = [len(anchors) for anchors in spec.anchors]
    if sum(counts) != len(sizes):
        if len(sizes) % len(heads):
            raise ValueError(f"anchors has {len(sizes)} sizes, which {len(heads)} heads cannot share equally")
        counts = [len(sizes) // len(heads)] * len(heads)
    by_area = iter(sorted(sizes, key=lambda size: float(size[0]) * float(size[1])))
    dealt = {head: list(islice(by_area, counts[head])) for head in sorted(heads, key=spec.strides.__getitem__)}
    return [dealt[head] for head in heads]


def _head_filters(head: Yolo, num_classes: int) -> int:
    return len(head.anchors) * (5 + num_classes)
