"""`model.metadata`: what is known about a model's weights, which every checkpoint and export carries as JSON."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError


def official_metadata(model: Network) -> dict[str, Any]:
    """Marks weights as official. The mark is a digest, so that it lapses once the model is trained any further."""
    return {"official": _heads_sha256(model)}


def current_metadata(model: Network) -> dict[str, Any]:
    """A copy of `model.metadata`. It has the entry "official" only while the weights are the official ones."""
    metadata = dict(model.metadata)
    if "official" in metadata and metadata["official"] != _heads_sha256(model):
        del metadata["official"]
    return metadata


def dump_metadata(metadata: Mapping[str, Any]) -> str:
    try:
        return json.dumps(dict(metadata))
    except (TypeError, ValueError) as error:
        raise InputError(f"model.metadata must be a dict that JSON can hold ({error})") from None


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _heads_sha256(model: Network) -> str:
    weights = torch.cat([conv.weight.detach().flatten() for conv in model.head_convs()])
    return hashlib.sha256(weights.to("cpu", torch.float32).numpy().tobytes()).hexdigest()
