"""Casts many convolutions' parameters for autocast in one launch, and their gradients back in one.

Autocast alone launches a cast for each parameter and each gradient: a fifth of a training step's operations.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor, nn

from yolo_cuda.models.architecture import Architecture
from yolo_cuda.utils.torch_internals import copy_all, has_hooks

# With one group, no gradient would be ready for another process until the backward pass had ended.
GROUPS = 4

ConvParameters = tuple[Tensor, Tensor | None]  # weight and bias


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = tensors[0].dtype
        ctx.set_materialize_grads(False)
        copies = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
        copy_all(copies, tensors)
        return copies

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        present = [grad for grad in grads if grad is not None]
        copies = iter(_CastAll.apply(ctx.dtype, *present) if present else ())
        return None, *(None if grad is None else next(copies) for grad in grads)


def group_convolutions(architecture: Architecture) -> dict[int, list[int]]:
    """Runs of convolutions with about equally many weights, by the first layer of each."""
    convs, shapes = architecture.convs, architecture.shapes
    sizes = [conv.filters * conv.size**2 * shapes[index - 1].channels // conv.groups for index, conv in convs.items()]
    total = sum(sizes)
    group_of = {index: (end - 1) * GROUPS // total for index, end in zip(convs, accumulate(sizes), strict=True)}
    groups = [list(indices) for _, indices in groupby(convs, group_of.get)]
    return {group[0]: group for group in groups}


def can_cast(conv: nn.Module) -> bool:
    """Whether `conv` trains in float32, and nothing would miss its own call, as pruning's hooks would."""
    if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros" or has_hooks(conv):
        return False
    weight, bias = conv.weight, conv.bias
    return weight.dtype is torch.float32 and weight.requires_grad and (bias is None or bias.requires_grad)


def cast_parameters(convs: Sequence[nn.Conv2d], dtype: torch.dtype) -> list[ConvParameters]:
    pairs = [(conv.weight, conv.bias) for conv in convs]
    copies = iter(
        _CastAll.apply(dtype, *(each for pair in pairs for each in pair if each is not None)) if pairs else ()
    )
    return [(next(copies), None if bias is None else next(copies)) for _, bias in pairs]
