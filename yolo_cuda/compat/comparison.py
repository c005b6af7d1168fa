"""Compares an adapter with the installed original, on a small fixed input and without a trace in the program."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

TOLERANCE = 1e-4

is_comparing = ContextVar("is_comparing", default=False)  # replaced functions then run their originals


@contextmanager
def comparing() -> Iterator[None]:
    """Inside, random numbers are the same every time, and new tensors are on the CPU and can have gradients."""
    random_state, token = torch.get_rng_state(), is_comparing.set(True)
    torch.default_generator.manual_seed(0)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        is_comparing.reset(token)
        torch.set_rng_state(random_state)


def same(ours: Any, theirs: Any) -> bool:
    """Whether two results have the same structure, types and shapes, and equal values up to rounding."""
    if type(ours) is not type(theirs):
        return False
    if isinstance(theirs, dict):
        return same(list(ours.items()), list(theirs.items()))
    if isinstance(theirs, list | tuple):
        return len(ours) == len(theirs) and all(map(same, ours, theirs))
    if not isinstance(theirs, Tensor):
        return ours == theirs
    if (ours.shape, ours.dtype, ours.requires_grad) != (theirs.shape, theirs.dtype, theirs.requires_grad):
        return False
    if not theirs.is_floating_point() or theirs.numel() == 0:
        return torch.equal(ours, theirs)
    size = theirs.abs()  # values far below the largest come from cancellation, and have its rounding errors
    return bool(((ours - theirs).abs() <= TOLERANCE * size.clamp(min=size.max() / 10)).all())


def loss_and_gradients(loss: Callable[[], Sequence[Any]], inputs: Sequence[Tensor], gradients: bool) -> list[Any]:
    """The result of `loss`, and on request the gradients of the one differentiable tensor in it.

    On a machine with GPUs, any backward pass starts CUDA's driver, after which CUDA_VISIBLE_DEVICES has no effect and
    forked processes cannot use autograd. So gradients are compared only once the program itself computes a loss.
    """
    result = loss()
    if not gradients:
        return [result]
    (parts,) = (value for value in result if isinstance(value, Tensor) and value.requires_grad)
    return [result, torch.autograd.grad(parts.flatten() @ torch.linspace(1, 2, parts.numel()), inputs)]


def copy_on_cpu(criterion: Any) -> Any:
    """A copy of a loss object in float32 on the CPU, which can be called without changing the original."""
    duplicate = copy.copy(criterion)
    for name, value in vars(criterion).items():
        if isinstance(value, Tensor):
            setattr(duplicate, name, value.to("cpu", torch.float32, copy=True))
        elif isinstance(value, nn.Module):
            setattr(duplicate, name, copy.deepcopy(value).cpu())
        elif isinstance(value, torch.device):
            setattr(duplicate, name, torch.device("cpu"))
        elif isinstance(value, list):
            setattr(duplicate, name, list(value))
    return duplicate


def example_targets(num_classes: int) -> Tensor:
    """Rows for two images, with boxes that overlap each other and sides from 1% to 60% of the input."""
    sides = torch.logspace(-1.8, -0.4, 16)[:, None] * (0.4 + 1.1 * torch.rand(16, 2))
    boxes = torch.cat((0.4 + 0.25 * torch.rand(16, 2), sides), dim=1)[torch.randperm(16)]
    images, classes = torch.arange(16) // 8, torch.randint(num_classes, (16,))
    return torch.cat((images[:, None], classes[:, None], boxes), dim=1)
