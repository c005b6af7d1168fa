"""Checkpoints: one safetensors file with all that is needed to rebuild a model. Nothing in it is executed.

Format 2 holds the state dict, with floats as float32, and any further tensors under `extra.`. Its metadata:

    format          "yolo-cuda"
    format_version  "2"
    architecture    Darknet cfg text: layers, anchors, class count, input size, resize mode and kind of NMS
    names           JSON list of class names
    metadata        JSON object: `model.metadata`
    extra           JSON object, for the writer's own use

Format 1 has no `metadata`, and its models are letterboxed although their cfg text does not say so.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, replacing, require_file
from yolo_cuda.utils.text import plain
from yolo_cuda.weights.cfg.reader import MAX_CFG_BYTES, parse_cfg
from yolo_cuda.weights.cfg.writer import format_cfg
from yolo_cuda.weights.metadata import current_metadata, dump_metadata
from yolo_cuda.weights.state import check_shapes, check_values

FORMAT = "yolo-cuda"
FORMAT_VERSION = "2"
_READABLE_VERSIONS = ("1", FORMAT_VERSION)
_EXTRA = "extra."


class Checkpoint(NamedTuple):
    """A model, and the `tensors` and `metadata` that its writer stored beside it, such as the state of a run."""

    model: Network
    tensors: dict[str, Tensor]
    metadata: dict[str, Any]


def write_checkpoint(
    path: PathLike,
    model: Network,
    tensors: Mapping[str, Tensor] | None = None,
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """Writes a checkpoint, replacing any old one atomically.

    Args:
        path: The file to write.
        model: The model, which is stored with its names and its own `model.metadata`.
        tensors: Further tensors that `read_checkpoint` gives back. Unlike `model.metadata`, no export carries them.
        metadata: Further JSON-ready values, likewise.
    """
    state = {key: value.float() if value.is_floating_point() else value for key, value in model.state_dict().items()}
    state |= {_EXTRA + key: value for key, value in (tensors or {}).items()}
    # Copies, because safetensors refuses tensors that share memory or are channels_last.
    state = {key: t.detach().to("cpu", memory_format=torch.contiguous_format, copy=True) for key, t in state.items()}
    header = {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "architecture": format_cfg(model.architecture),
        "names": json.dumps(model.names),
        "metadata": dump_metadata(current_metadata(model)),
        "extra": json.dumps(dict(metadata or {})),
    }
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would leave the file readable by its owner alone
        try:
            save_file(state, partial, header)
        except SafetensorError as error:
            raise OSError(f"{path}: {error}") from None
        partial.chmod(mode)


def read_checkpoint(path: PathLike, extra_tensors: bool = True) -> Checkpoint:
    """Reads a checkpoint.

    Args:
        path: The file to read.
        extra_tensors: Whether to read the tensors that are not the model's.

    Returns:
        The model, on the CPU and in eval mode, and whatever else was stored with it.
    """
    path = require_file(path)
    try:
        with safe_open(path, "pt") as file:
            header = _checked_header(file.metadata() or {}, path)
            keys = [key for key in list(file.keys()) if extra_tensors or not key.startswith(_EXTRA)]
            # Cloned, so that the model does not change or crash when the mapped file is rewritten.
            state = {key: file.get_tensor(key).clone() for key in keys}
    except SafetensorError as error:
        raise InputError(f"{path}: not a whole safetensors file ({plain(error)[:200]})") from None
    tensors = {key.removeprefix(_EXTRA): state.pop(key) for key in keys if key.startswith(_EXTRA)}
    architecture = parse_cfg(header["architecture"], f"{path}: architecture", default_resize="letterbox")
    names, metadata = _json(header, "names", list, path), _json(header, "extra", dict, path)
    check_shapes(state, architecture, path)
    check_values(state, path)
    try:
        model = Network.from_state(architecture, state, names)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if header["format_version"] != "1":
        model.metadata = _json(header, "metadata", dict, path)
    return Checkpoint(model, tensors, metadata)


def _checked_header(header: dict[str, str], path: Path) -> dict[str, str]:
    if header.get("format") != FORMAT:
        raise InputError(f"{path}: not a yolo-cuda checkpoint (its metadata does not describe a model)")
    if (version := header.get("format_version", "")) not in _READABLE_VERSIONS:
        cause = f"checkpoint format version {version[:20]!r} is not known; this yolo-cuda reads up to {FORMAT_VERSION}"
        raise InputError(f"{path}: {cause}, so upgrade it")
    if not 0 < len(header.get("architecture", "")) <= MAX_CFG_BYTES:
        raise InputError(f"{path}: the architecture is missing, or above the limit of {MAX_CFG_BYTES:,} bytes")
    return header


def _json(header: dict[str, str], key: str, kind: type, path: Path) -> Any:
    try:
        value = json.loads(header[key])
    except (KeyError, ValueError, RecursionError):
        value = None
    if not isinstance(value, kind):
        raise InputError(f"{path}: the metadata entry {key!r} is missing or damaged")
    return value
