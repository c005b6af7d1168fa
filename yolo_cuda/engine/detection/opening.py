"""Picks the source of heads for whatever a user hands to `Detector` as the model."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import nn

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.engine.detection.head_source import HeadSource
from yolo_cuda.engine.detection.torch_heads import ModuleHeads, NetworkHeads, describe_model
from yolo_cuda.models import Network
from yolo_cuda.models.architecture import Size
from yolo_cuda.utils.device import choose_device, choose_precision
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights import load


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
        model, names = load(model, cfg, names=names), None
    elif cfg is not None:
        raise InputError("cfg goes with a weights file; a model has its own layers")
    info = describe_model(model, spec, cast(Sequence[str] | None, names), size)
    if device is None:
        device = next((weight.device for weight in model.parameters() if weight.is_cuda), None)
    device = choose_device(device)
    dtype = choose_precision(device, precision)
    if isinstance(model, Network):
        return NetworkHeads(model.folded(), info, device, dtype)
    return ModuleHeads(model, info, device, dtype)
