"""Picks the source of heads for whatever a user hands to `Detector` as the model."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.engine.detection.head_source import HeadSource
from yolo_cuda.engine.detection.torch_heads import ModuleHeads, NetworkHeads, describe_model
from yolo_cuda.models import Network
from yolo_cuda.models.architecture import Size, as_height_width
from yolo_cuda.utils.device import choose_device, choose_precision
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights import load
from yolo_cuda.weights.names import given_names


def open_heads(
    model: nn.Module | PathLike,
    size: Size | None,
    device: str | int | torch.device | None,
    precision: str | torch.dtype | None,
    cfg: PathLike | None,
    names: PathLike | Sequence[str] | None,
    spec: HeadSpec | None,
) -> HeadSource:
    """The arguments are those of `Detector`."""
    if not isinstance(model, nn.Module):
        if spec is not None:
            raise InputError(f"{model}: spec goes with a module of your own; a file describes its heads itself")
        if Path(model).suffix.lower() == ".onnx":
            return _open_export(model, size, device, precision, cfg, names)
        model, names = load(model, cfg, names=names), None
    elif cfg is not None:
        raise InputError("cfg goes with a weights file; a model has its own layers")
    info = describe_model(model, spec, names, size)
    if device is None:
        device = next((weight.device for weight in model.parameters() if weight.is_cuda), None)
    device = choose_device(device)
    dtype = choose_precision(device, precision)
    if isinstance(model, Network):
        return NetworkHeads(model.folded(), info, device, dtype)
    return ModuleHeads(model, info, device, dtype)


def _open_export(
    path: PathLike,
    size: Size | None,
    device: str | int | torch.device | None,
    precision: str | torch.dtype | None,
    cfg: PathLike | None,
    names: PathLike | Sequence[str] | None,
) -> HeadSource:
    from yolo_cuda.engine.detection.onnx_heads import OnnxHeads  # only an export should wait for onnx to load

    if cfg is not None:
        raise InputError(f"{path}: an export carries its own network, so leave cfg out")
    heads = OnnxHeads(path, device, precision)
    if size is not None and as_height_width(size) != heads.info.input_size:
        height, width = heads.info.input_size
        raise InputError(f"{path}: an export's size is fixed, and this one's is {height}x{width}; export it again")
    if names is not None:
        heads.info = replace(heads.info, names=given_names(names, heads.info.spec.num_classes))
    return heads
