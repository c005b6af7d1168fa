"""The files that go with Darknet weights under the same stem: the cfg, the class names and the model's metadata.

People edit the first two, so an export replaces one only if it is just as an earlier export left it. To tell, the
first line of an exported cfg is a comment with the checksums of both.
"""

import json
import re
import warnings
import zlib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from yolo_cuda.common.class_names import MAX_NAMES_BYTES
from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import read_text, replacing
from yolo_cuda.weights.cfg.reader import MAX_CFG_BYTES, read_cfg
from yolo_cuda.weights.cfg.writer import format_cfg
from yolo_cuda.weights.darknet import write_weights
from yolo_cuda.weights.metadata import current_metadata, dump_metadata, file_sha256
from yolo_cuda.weights.names import read_names_for

METADATA_SUFFIX = ".yolo-cuda.json"
MAX_METADATA_BYTES = 2**27
_STAMP = "# Written by yolo-cuda. CRC-32 of the rest of this file: {}, of the class names: {}\n"
_STAMP_PATTERN = re.compile(_STAMP.format(r"(\w+)", r"(\w+)"))


def write_darknet(model: Network, path: Path) -> list[Path]:
    """Writes the weights and their sidecars, all or none. Returns the files that now hold the model."""
    cfg, names, sidecar = (path.with_suffix(suffix) for suffix in (".cfg", ".names", METADATA_SUFFIX))
    texts = _texts_to_write(model, cfg, names)
    metadata = json.loads(dump_metadata(current_metadata(model)))
    with ExitStack() as stack:
        weights = stack.enter_context(replacing(path))
        write_weights(model, weights)
        if metadata:
            texts[sidecar] = json.dumps({"weights_sha256": file_sha256(weights), "metadata": metadata}) + "\n"
        for file, text in texts.items():
            stack.enter_context(replacing(file)).write_text(text, encoding="utf-8")
    if metadata:
        return [path, cfg, names, sidecar]
    sidecar.unlink(missing_ok=True)  # it spoke of the weights that have just been replaced
    return [path, cfg, names]


def read_metadata(weights: Path) -> dict[str, Any]:
    """The metadata that was exported with these very weights, if any."""
    sidecar = weights.with_suffix(METADATA_SUFFIX)
    if not sidecar.exists():
        return {}
    text = read_text(sidecar, MAX_METADATA_BYTES)
    try:
        content = json.loads(text)
        digest, metadata = content["weights_sha256"], {**content["metadata"]}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise InputError(f"{sidecar}: the file is damaged; export the model again, or delete it") from None
    if digest != file_sha256(weights):
        warnings.warn(f"{sidecar} is ignored, as it was written for other weights than {weights.name}", stacklevel=3)
        return {}
    return metadata


def _texts_to_write(model: Network, cfg: Path, names: Path) -> dict[Path, str]:
    """A user's own file stays if it fits the model, and otherwise stops the export."""
    for name in model.names:
        if name.strip().splitlines() != [name]:
            raise InputError(f"{names}: the class name {name!r} cannot stand on a line of a .names file")
    body, lines = format_cfg(model.architecture), "".join(f"{name}\n" for name in model.names)
    texts = {cfg: _STAMP.format(_checksum(body), _checksum(lines)) + body, names: lines}

    old_cfg = read_text(cfg, MAX_CFG_BYTES) if cfg.exists() else ""
    stamp = _STAMP_PATTERN.match(old_cfg)
    if stamp:
        is_cfg_ours = stamp[1] == _checksum(old_cfg[stamp.end() :])
    else:  # version 0.1.0 wrote neither the stamp nor letter_box
        is_cfg_ours = old_cfg == body.replace("letter_box=1\n", "")
    if cfg.exists() and not is_cfg_ours:
        _require_same_network(cfg, model.architecture)
        del texts[cfg]
    if names.exists() and not (stamp and stamp[2] == _checksum(read_text(names, MAX_NAMES_BYTES))):
        if read_names_for(names, len(model.names)) != model.names:
            advice = "give the model these names (--names), delete the file, or save under another name"
            raise InputError(f"{names}: these names are not the model's and would be lost; {advice}")
        del texts[names]
    return texts


def _require_same_network(cfg: Path, architecture: Architecture) -> None:
    described = replace(read_cfg(cfg), flip=architecture.flip)
    if described.adapted(resize=architecture.resize) != architecture:
        raise InputError(f"{cfg}: this describes another model and would be lost; save under another name")
    if described.resize != architecture.resize:
        line = f"letter_box={architecture.resize == 'letterbox':d}"
        raise InputError(f"{cfg}: this model needs {line} in [net]; put it there, or save under another name")


def _checksum(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
