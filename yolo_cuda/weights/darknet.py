"""Darknet's `.weights` and `.names` files."""

import math
import struct
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, read_text, replacing, require_file
from yolo_cuda.weights.cfg.reader import MAX_CFG_BYTES, read_cfg
from yolo_cuda.weights.cfg.writer import format_cfg
from yolo_cuda.weights.state import check_values

MAX_NAMES_BYTES = 2**24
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


def write_darknet(model: Network, path: Path) -> None:
    """Writes `path`, and the `.cfg` and `.names` of the same stem."""
    for name in model.names:
        if name.strip().splitlines() != [name]:
            raise InputError(f"{path}: the class name {name!r} cannot stand on a line of a .names file")
    state = model.state_dict()
    with ExitStack() as stack:
        for companion, text in _companions_to_write(model, path).items():
            stack.enter_context(replacing(companion)).write_text(text, encoding="utf-8")
        with stack.enter_context(replacing(path)).open("wb") as file:
            file.write(_VERSION.pack(*_WRITTEN_VERSION) + bytes(8))
            for index in model.architecture.convs:
                for key, _ in _fields(model.architecture, index):
                    file.write(state[key].to("cpu", torch.float32).numpy().astype("<f4").tobytes())


def _companions_to_write(model: Network, path: Path) -> dict[Path, str]:
    """A user's own cfg holds training settings and comments, so it stays if it fits and is never replaced."""
    cfg, names = path.with_suffix(".cfg"), path.with_suffix(".names")
    texts = {cfg: format_cfg(model.architecture), names: "".join(f"{name}\n" for name in model.names)}
    existing = read_cfg(cfg) if cfg.exists() else None
    if existing and read_text(cfg, MAX_CFG_BYTES) == format_cfg(existing):  # from an earlier export
        return texts
    for companion, fits in ((cfg, existing == model.architecture), (names, _lists(names, model.names))):
        if companion.exists() and not fits:
            raise InputError(f"{companion}: this describes another model and would be lost; save under another name")
    return {companion: text for companion, text in texts.items() if not companion.exists()}


def _lists(path: Path, names: list[str]) -> bool:
    return path.exists() and read_names(path) == names


def read_names(path: PathLike) -> list[str]:
    """One class name on each line that is not blank."""
    return [name for line in read_text(path, MAX_NAMES_BYTES).split("\n") if (name := line.strip())]
