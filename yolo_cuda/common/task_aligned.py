"""The options, argument checks and result of the task-aligned loss, shared by the kernels and the reference."""

import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from yolo_cuda.common.checks import check_float_tensor, real_dtype
from yolo_cuda.common.loss_options import in_range
from yolo_cuda.common.spec import MAX_HEADS


class TaskAlignedResult(NamedTuple):
    """The loss as 0-d tensors, and the assignment. The parts are unweighted, and `total` is their weighted sum."""

    total: Tensor
    box: Tensor
    cls: Tensor
    dfl: Tensor  # the L1 loss, where a side has a single bin
    assigned: Tensor  # [B, N]: the row of `targets` that each cell is trained on, or -1
    target_scores: Tensor  # [B, N]: the target of that row's class, or 0


class TaskAlignedRecipe(NamedTuple):
    """The options of `TaskAlignedLoss` at one call."""

    strides: tuple[float, ...]
    topk: int
    second_topk: int | None
    alpha: float
    beta: float
    epsilon: float
    widen_below: float
    widen_to: float
    box_weight: float
    cls_weight: float
    dfl_weight: float

    def grids(self, height: int, width: int) -> list[tuple[int, int]]:
        """Each head's height and width in cells, for an input of this size."""
        return [(-(-height // int(stride)), -(-width // int(stride))) for stride in self.strides]


class TaskAlignedLossBase(nn.Module):
    """Holds the options as plain attributes, which may be changed between calls."""

    class_weights: Tensor | None

    def __init__(
        self,
        strides: Sequence[float] = (8, 16, 32),
        *,
        topk: int = 10,
        second_topk: int | None = None,
        alpha: float = 0.5,
        beta: float = 6.0,
        epsilon: float = 1e-9,
        widen_below: float | None = None,
        widen_to: float | None = None,
        class_weights: Sequence[float] | Tensor | None = None,
        box_weight: float = 7.5,
        cls_weight: float = 0.5,
        dfl_weight: float = 1.5,
    ) -> None:
        super().__init__()
        self.strides = tuple(float(stride) for stride in strides)
        check_strides(self.strides)
        self.topk = operator.index(topk)
        self.second_topk = None if second_topk is None else operator.index(second_topk)
        check_topk(self.topk, self.second_topk)
        self.alpha = in_range("alpha", alpha)
        self.beta = in_range("beta", beta)
        self.epsilon = in_range("epsilon", epsilon)
        if self.beta == 0 or self.epsilon == 0:
            raise ValueError(f"beta and epsilon must be above 0, got {beta} and {epsilon}")
        self.widen_to = in_range("widen_to", second_stride(self.strides) if widen_to is None else widen_to)
        self.widen_below = in_range("widen_below", self.widen_to if widen_below is None else widen_below)
        self.box_weight = in_range("box_weight", box_weight)
        self.cls_weight = in_range("cls_weight", cls_weight)
        self.dfl_weight = in_range("dfl_weight", dfl_weight)
        weights = None if class_weights is None else torch.as_tensor(class_weights)
        self.register_buffer("class_weights", weights, persistent=False)

    def _recipe(self) -> TaskAlignedRecipe:
        return TaskAlignedRecipe(*[getattr(self, name) for name in TaskAlignedRecipe._fields])


def second_stride(strides: Sequence[float]) -> float:
    """The side to which ultralytics widens small boxes. With one head it is that head's stride."""
    return strides[min(1, len(strides) - 1)]


def check_strides(strides: Sequence[float]) -> None:
    whole = all(1 <= stride < math.inf and stride == int(stride) for stride in strides)
    if not (whole and 1 <= len(strides) <= MAX_HEADS):
        raise ValueError(f"strides must be 1 to {MAX_HEADS} whole numbers from 1 up, got {list(strides)}")


def check_topk(topk: int, second_topk: int | None) -> None:
    if topk < 1 or (second_topk is not None and second_topk < 1):
        raise ValueError(f"topk and second_topk must be at least 1, got {topk} and {second_topk}")


def check_inputs(boxes: Tensor, scores: Tensor, image_size: Sequence[int], recipe: TaskAlignedRecipe) -> None:
    check_float_tensor("boxes", boxes)
    check_float_tensor("scores", scores)
    check_topk(recipe.topk, recipe.second_topk)
    if not isinstance(image_size, Sequence) or len(image_size) != 2 or min(image_size) < 1:
        raise ValueError(f"image_size must be the input's height and width in pixels, got {image_size}")
    cells = 0
    for lines, columns in recipe.grids(*image_size):
        cells += lines * columns
    shape = boxes.shape
    if len(shape) != 3 or shape[1] == 0 or shape[1] % 4 != 0 or shape[2] != cells:
        raise ValueError(
            f"boxes has shape {list(shape)}, expected [B, 4*R, {cells}] for a {image_size[0]}x{image_size[1]} input "
            f"at strides {[int(stride) for stride in recipe.strides]}"
        )
    if scores.dim() != 3 or scores.shape[0] != shape[0] or scores.shape[1] == 0 or scores.shape[2] != cells:
        raise ValueError(f"scores has shape {list(scores.shape)}, expected [{shape[0]}, C, {cells}] like boxes")
    if scores.device != boxes.device:
        raise ValueError(f"scores is on {scores.device}, expected {boxes.device} like boxes")
    if real_dtype(scores.dtype) is not real_dtype(boxes.dtype):
        raise TypeError(f"boxes is {boxes.dtype} and scores is {scores.dtype}, expected both or neither in float64")


def prepare_class_weights(class_weights: Tensor | None, scores: Tensor) -> Tensor | None:
    """Contiguous, on the scores' device and in the type of their arithmetic."""
    if class_weights is None:
        return None
    if class_weights.numel() != scores.shape[1]:
        raise ValueError(f"class_weights has {class_weights.numel()} values, expected {scores.shape[1]}, one a class")
    weights = class_weights.detach().to(scores.device, real_dtype(scores.dtype), non_blocking=class_weights.is_cpu)
    return weights.flatten().contiguous()


def cell_centres(grids: Sequence[Sequence[int]], strides: Sequence[float], like: Tensor) -> tuple[Tensor, Tensor]:
    """Each cell's x and y in strides, `[N, 2]`, and its stride, `[N, 1]`, with the type and device of `like`."""
    centres = []
    for lines, columns in grids:
        y, x = (torch.arange(count, device=like.device).to(like.dtype) + 0.5 for count in (lines, columns))
        centres.append(torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=2).flatten(0, 1))
    steps = [like.new_full((len(head), 1), stride) for head, stride in zip(centres, strides, strict=True)]
    return torch.cat(centres), torch.cat(steps)
