"""Facts about the installation and about a model."""

import math
import platform
import warnings
from dataclasses import astuple
from pathlib import Path
from typing import NamedTuple, assert_never

import torch

from yolo_cuda import __version__, ops
from yolo_cuda.models import Architecture, Network
from yolo_cuda.models.layers import (
    AvgPool,
    Conv,
    Dropout,
    Layer,
    MaxPool,
    Route,
    ScaleChannels,
    Shortcut,
    Upsample,
    Yolo,
    inputs_of,
)


class LayerRow(NamedTuple):
    number: int
    kind: str
    settings: str
    output: str
    parameters: int
    flops: int


def installation() -> dict[str, str]:
    build = ops.build_info()
    kernels = f"CUDA {build.cuda_version} for {', '.join(build.architectures)}" if build.cuda_version else "CPU only"
    return {
        "yolo-cuda": __version__,
        "Python": platform.python_version(),
        "PyTorch": f"{torch.__version__} ({f'CUDA {torch.version.cuda}' if torch.version.cuda else 'CPU only'})",
        "built with": kernels,
        "driver": f"supports CUDA {build.driver_version}" if build.driver_version else "none found",
    }


def devices() -> dict[str, str]:
    """A description of each device, by its name."""
    found = {"cpu": f"{platform.machine()}, {torch.get_num_threads()} threads"}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        gpu = torch.cuda.get_device_properties(index)
        found[f"cuda:{index}"] = f"{gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
    return found


def layer_rows(architecture: Architecture) -> list[LayerRow]:
    """FLOPs are those of the convolutions, two for each multiply-add, as Darknet counts them."""
    rows = []
    for index, layer in enumerate(architecture.layers):
        shape = architecture.shapes[index]
        kernel = math.prod(architecture.kernel_shape(index)) if isinstance(layer, Conv) else 0
        description = (type(layer).__name__, _settings(layer, index), str(shape))
        rows.append(
            LayerRow(index, *description, architecture.parameters_of(index), 2 * kernel * shape.height * shape.width)
        )
    return rows


def _settings(layer: Layer, index: int) -> str:
    match layer:
        case Conv():
            groups = f" in {layer.groups} groups" if layer.groups > 1 else ""
            return f"{layer.size}x{layer.size}/{layer.stride}{groups}, {'bn, ' * layer.batch_norm}{layer.activation}"
        case MaxPool():
            return f"{layer.size}x{layer.size}/{layer.stride}"
        case Route() | Shortcut() | ScaleChannels():
            part = f", part {layer.group_id} of {layer.groups}" if isinstance(layer, Route) and layer.groups > 1 else ""
            return f"from {', '.join(map(str, inputs_of(layer, index)))}{part}"
        case Yolo():
            return " ".join(f"{width:.4g},{height:.4g}" for width, height in layer.anchors)
        case Upsample() | Dropout() | AvgPool():
            return ", ".join(map(str, astuple(layer)))
        case _:
            assert_never(layer)


def write_graph(model: Network, folder: Path) -> None:
    """Writes an event file for TensorBoard's Graphs tab."""
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(str(folder.absolute())) as writer, warnings.catch_warnings():
        warnings.filterwarnings("ignore", message=".*torch.jit.*")  # add_graph still traces with TorchScript
        # Its check compares the traced stock layers with the fused ones, which round differently.
        warnings.filterwarnings("ignore", category=torch.jit.TracerWarning)
        writer.add_graph(model, torch.zeros(1, 3, *model.input_size))
