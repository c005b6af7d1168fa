"""How fast a run learns: its batch, its learning rates, and whether its batch-norm statistics move."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor

from yolo_cuda.models import Network

# A run with few steps gains more from twice as many than it loses to their noise.
FEW_STEPS = 1_000
FEW_STEPS_FROM_RANDOM = 300  # above this, such a run gains little from it and takes a tenth longer
# Few boxes are soon learnt by heart, at the cost of all that the weights knew. Below this many, they move less.
ENOUGH_BOXES = 2_500
# However few the boxes, a head has new classes to learn. Its steps add up to at least this many at the full rate.
MIN_HEAD_STEPS = 70
# A step's length ignores a weight's size, which in trained networks differs fortyfold from layer to layer. A kernel
# with this root mean square learns at the full rate, and the others in proportion.
USUAL_RMS = 0.1
NORM_FACTOR = 2.0  # for trained scales and biases, which are far larger
# A run refines a model that finds all its classes already. That model has more to lose, and in a brief run hardly
# anything to gain.
MIN_AP50_TO_REFINE = 0.25
REFINING_FACTOR = 0.1
BRIEF_REFINING = 250  # steps


@dataclass(frozen=True)
class Rates:
    """Chosen once, since they depend on the starting weights."""

    peak_lr: float = 0.0
    factors: dict[str, float] = field(default_factory=dict)  # for the trained parameters that a run starts from
    freezes_statistics: bool = False

    @classmethod
    def choose(
        cls, model: Network, trained: Collection[int], refines: bool, steps: int, boxes: int, lr: float | None
    ) -> Self:
        """`trained` holds the layers that start from given weights, and `lr` is the user's choice."""
        # A short run needs long strides to get anywhere. A long one ends lower with the smaller noise of short ones.
        default = min(max(3e-3 * (400 / steps) ** 0.25, 5e-4), 3e-3)
        if refines:
            default *= REFINING_FACTOR * min(steps / BRIEF_REFINING, 1) ** 2
        freedom, factors = min(boxes / ENOUGH_BOXES, 1) ** (2 / 3), {}
        head_factor = freedom if refines else max(freedom, min(MIN_HEAD_STEPS / steps, 1))
        for index in sorted(trained):
            is_head = index + 1 in model.architecture.heads
            for name, values in model.blocks[index].named_parameters(f"blocks.{index}"):
                factors[name] = head_factor if is_head else freedom * _size_factor(values.detach())
        return cls(lr or default, factors, refines and steps < BRIEF_REFINING)


def _size_factor(values: Tensor) -> float:
    factor = float(values.square().mean().sqrt()) / USUAL_RMS if values.ndim > 1 else NORM_FACTOR
    # Powers of two, because each distinct rate costs a launch of Adam.
    return 2.0 ** round(math.log2(min(max(factor, 1 / 16), 8)))


def default_batch(usual: int, photos: int, epochs: int, has_weights: bool) -> int:
    few = FEW_STEPS if has_weights else FEW_STEPS_FROM_RANDOM
    return usual // 2 if photos * epochs < few * usual else usual
