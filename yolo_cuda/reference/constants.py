"""Small tables of numbers, on the device of the tensors that they meet."""

from typing import Any

import torch
from torch import Tensor


def constant(values: Any, like: Tensor) -> Tensor:
    """`like.new_tensor(values)`, which on a GPU would wait for all the work that is queued."""
    if torch.compiler.is_compiling():  # the compiler keeps it on the device, and no call copies it
        return like.new_tensor(values)
    return torch.tensor(values, dtype=like.dtype, device="cpu").to(like.device, non_blocking=True)
