"""Darknet's `.weights` files."""

import math
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import require_file
from yolo_cuda.weights.state import check_values

_VERSION = struct.Struct("<3i")
_WRITTEN_VERSION = (0, 2, 0)
_NORM_FIELDS = ("norm.bias", "norm.weight", "norm.running_mean", "norm.running_var")


def _fields(architecture: Architecture, index: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """The state-dict key and shape of each array of one convolution, in file order."""
    conv = architecture.convs[index]
    for name in _NORM_FIELDS if conv.batch_norm else ("conv.bias",):
        yield f"blocks.{index}.{name}", (conv.filters,)
    yield f"blocks.{index}.conv.weight", architecture.kernel_shape(index)


def layer_ends(architecture: Architecture) -> dict[int, int]:
    """For each convolution, the bytes from the end of the header to the end of its arrays."""
    ends, total = {}, 0
    for index in architecture.convs:
        ends[index] = total = total + sum(4 * math.prod(shape) for _, shape in _fields(architecture, index))
    return ends


def payload_bytes(architecture: Architecture) -> int:
    return max(layer_ends(architecture).values())


def measure_weights(path: Path) -> tuple[int, int]:
    """The bytes in the file's header, and after it."""
    with require_file(path).open("rb") as file:
        start = file.read(_VERSION.size)
    major, minor, revision = _VERSION.unpack(start) if len(start) == _VERSION.size else _WRITTEN_VERSION
    if not all(0 <= number < 1000 for number in (major, minor, revision)):
        raise InputError(f"{path}: not a Darknet .weights file (it does not start with a version number)")
    header = _VERSION.size + (8 if 10 * major + minor >= 2 else 4)
    return header, path.stat().st_size - header


def read_weights(path: Path, architecture: Architecture, last_layer: int | None = None) -> dict[str, Tensor]:
    """The state dict in a file that holds exactly the whole network, or exactly the layers up to `last_layer`."""
    header, actual = measure_weights(path)
    ends = {index: end for index, end in layer_ends(architecture).items() if last_layer is None or index <= last_layer}
    if actual != (expected := max(ends.values())):
        raise InputError(
            f"{path}: expected {header + expected} bytes for this model with {architecture.num_classes} classes, "
            f"but the file has {header + actual}; it is {'cut short or ' if actual < expected else ''}for another model"
        )
    state = {}
    with path.open("rb") as file:
        file.seek(header)
        for index in ends:
            for key, shape in _fields(architecture, index):
                state[key] = torch.from_numpy(np.fromfile(file, "<f4", math.prod(shape)).reshape(shape))
            if architecture.convs[index].batch_norm:
                state[f"blocks.{index}.norm.num_batches_tracked"] = torch.tensor(0)
    check_values(state, path)
    return state


def write_weights(model: Network, path: Path) -> None:
    state = model.state_dict()
    with path.open("wb") as file:
        file.write(_VERSION.pack(*_WRITTEN_VERSION) + bytes(8))
        for index in model.architecture.convs:
            for key, _ in _fields(model.architecture, index):
                file.write(state[key].to("cpu", torch.float32).numpy().astype("<f4").tobytes())
