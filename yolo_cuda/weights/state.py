"""Checks on the tensors that a weights file or checkpoint supplies."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.layers import BATCH_NORM_EPS
from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError


def check_shapes(state: Mapping[str, Tensor], architecture: Architecture, path: Path) -> None:
    with torch.device("meta"):
        expected = Network(architecture).state_dict()
    if surplus := state.keys() - expected.keys():
        raise InputError(f"{path}: the tensor {min(surplus)[:80]!r} does not belong to the architecture")
    for key, tensor in expected.items():
        if key not in state:
            raise InputError(f"{path}: the tensor {key} is missing")
        if (state[key].shape, state[key].dtype) != (tensor.shape, tensor.dtype):
            found, wanted = (f"{each.dtype} {list(each.shape)}" for each in (state[key], tensor))
            raise InputError(f"{path}: the tensor {key} is {found}, expected {wanted}")


def check_values(state: Mapping[str, Tensor], path: Path) -> None:
    """A model that holds NaN would find nothing in any photo and give no hint why."""
    for key, tensor in state.items():
        low, high = tensor.aminmax()
        if not (low.isfinite() and high.isfinite()):
            raise InputError(f"{path}: {key} holds NaN or infinity; the file is damaged or its training diverged")
        # Published weights hold variances just below zero, which epsilon makes harmless.
        if key.endswith("running_var") and low + BATCH_NORM_EPS <= 0:
            raise InputError(f"{path}: {key} holds a negative variance; the file is damaged or for another model")
