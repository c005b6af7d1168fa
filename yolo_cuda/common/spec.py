"""What the raw heads of a detector mean."""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

MAX_HEADS = 5
MAX_SIZE_LOGIT = 15.0

YOLOV3_ANCHORS = (
    ((116, 90), (156, 198), (373, 326)),
    ((30, 61), (62, 45), (59, 119)),
    ((10, 13), (16, 30), (33, 23)),
)


@dataclass(frozen=True, init=False)
class HeadSpec:
    """Anchors, strides and decode rule of a model's heads. Frozen and hashable.

    Args:
        anchors: `anchors[head][a]` is `(w, h)` in input pixels. Heads may differ in their number of anchors.
        strides: The input pixels to a cell, for each of one to five heads.
        num_classes: The class channels of an anchor.
        scale_xy: The span of a centre's offset, in cells: one value, or one for each head.
        wh: A side is the anchor's times `exp(t)` for "exp", and times `(2σ(t))²` for "square".
    """

    anchors: tuple[tuple[tuple[float, float], ...], ...]
    strides: tuple[float, ...]
    num_classes: int
    scale_xy: tuple[float, ...]
    wh: Literal["exp", "square"]

    def __init__(
        self,
        anchors: Iterable[Iterable[Iterable[Any]]],
        strides: Iterable[Any],
        num_classes: int,
        scale_xy: float | Iterable[float] = 1.0,
        wh: Literal["exp", "square"] = "exp",
    ) -> None:
        try:
            sizes = tuple(tuple((float(w), float(h)) for w, h in head) for head in anchors)
        except (TypeError, ValueError):
            raise ValueError("anchors must hold one list of (width, height) pairs for each head") from None
        steps = tuple(int(stride) if float(stride).is_integer() else float(stride) for stride in strides)
        given: Any = scale_xy.tolist() if hasattr(scale_xy, "tolist") else scale_xy  # 0-d arrays claim to be iterable
        scales = tuple(map(float, given)) if isinstance(given, Iterable) else (float(given),) * len(steps)

        if not 1 <= len(steps) <= MAX_HEADS:
            raise ValueError(f"strides must describe 1 to {MAX_HEADS} heads, got {len(steps)}")
        for name, values in (("anchors", sizes), ("scale_xy", scales)):
            if len(values) != len(steps):
                raise ValueError(f"{name} has {len(values)} entries, expected one for each of {len(steps)} strides")
        if not all(sizes):
            raise ValueError("anchors must hold at least one (width, height) pair for each head")
        sides = [side for head in sizes for anchor in head for side in anchor]
        for name, numbers in (("anchors", sides), ("strides", steps), ("scale_xy", scales)):
            if not all(0 < number < math.inf for number in numbers):
                raise ValueError(f"{name} must be positive and finite, got {list(numbers)}")
        if operator.index(num_classes) < 1:
            raise ValueError(f"num_classes must be at least 1, got {num_classes}")
        if wh not in ("exp", "square"):
            raise ValueError(f'wh must be "exp" or "square", got {wh!r}')

        self.__dict__.update(anchors=sizes, strides=steps, num_classes=int(num_classes), scale_xy=scales, wh=wh)
        # Every call of a kernel looks the spec up. Of numbers alone, the hash also holds in another process.
        self.__dict__["_hash"] = hash((sizes, steps, self.num_classes, scales))

    def __hash__(self) -> int:
        return self.__dict__["_hash"]

    @classmethod
    def yolov3(cls, num_classes: int = 80) -> Self:
        """The nine COCO anchors on strides 32, 16 and 8.

        Args:
            num_classes: The class channels of an anchor.
        """
        return cls(YOLOV3_ANCHORS, (32, 16, 8), num_classes)
