"""Starts a new model from the weights of another, for fine-tuning."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from yolo_cuda.models.architecture import MAX_CLASSES, Architecture
from yolo_cuda.models.network import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights.checkpoint import read_checkpoint
from yolo_cuda.weights.darknet import layer_ends, measure_weights, payload_bytes, read_weights
from yolo_cuda.weights.download import locate_weights
from yolo_cuda.weights.official import recognise
from yolo_cuda.weights.store import darknet_architecture, is_checkpoint, load


@dataclass(frozen=True)
class Pretrained:
    """Weights to start from. `architecture` is None where the file does not tell, as with a backbone."""

    path: Path
    model: Network | None

    @property
    def architecture(self) -> Architecture | None:
        return self.model.architecture if self.model else None

    def copy_into(self, model: Network) -> list[int]:
        """Fills the layers that the two networks share, and returns their indices in `model.blocks`.

        A head for other classes keeps its box and objectness filters, and those of classes with the same name.
        """
        target = model.architecture
        if self.model is None:
            source, state = _read_undescribed(self.path, target)
            names: Sequence[str | None] = model.names if source == target else [None] * source.num_classes
        else:
            source, state, names = self.model.architecture, self.model.state_dict(), self.model.names
        shared = [index for index in _shared_convs(source, target) if f"blocks.{index}.conv.weight" in state]
        if 2 * len(shared) < min(len(source.convs), len(target.convs)) and self.model is not None:
            raise InputError(f"{self.path}: these weights are for another network; only {len(shared)} layers match")
        for index in shared:
            rows = _head_rows(source, names, model, index + 1) if index + 1 in target.heads else None
            _copy_block(state, model, index, rows)
        return shared


def open_pretrained(weights: PathLike, cfg: PathLike | None = None) -> Pretrained:
    """Opens a checkpoint, Darknet weights, a backbone such as `darknet53.conv.74`, or an official name."""
    path = locate_weights(weights)
    if is_checkpoint(path):
        return Pretrained(path, read_checkpoint(path, extra_tensors=False).model)
    described = darknet_architecture(path, cfg, recognise(path))
    whole = described is not None and payload_bytes(described) == measure_weights(path)[1]
    return Pretrained(path, load(path, cfg) if whole else None)


def _read_undescribed(path: Path, target: Architecture) -> tuple[Architecture, dict[str, Tensor]]:
    """Reads a file that holds the target's first layers, or all of them for some number of classes."""
    header, size = measure_weights(path)
    for index, end in layer_ends(target).items():
        if end == size:
            return target, read_weights(path, target, last_layer=index)
    one, two = (payload_bytes(target.adapted(count)) for count in (1, 2))
    more_classes, left_over = divmod(size - one, two - one)
    if left_over or not 0 <= more_classes < MAX_CLASSES:
        raise InputError(
            f"{path}: its {header + size} bytes are neither this model ({header + payload_bytes(target)} bytes), "
            "nor its first layers, nor the same model with other classes"
        )
    source = target.adapted(1 + more_classes)
    return source, read_weights(path, source)


def _shared_convs(source: Architecture, target: Architecture) -> list[int]:
    """The convolutions before the first layer at which the networks differ in more than classes and anchors."""
    shared = []
    for index, (theirs, ours) in enumerate(zip(source.layers, target.layers, strict=False)):
        if index in source.heads and index in target.heads:
            continue
        if index in source.convs and index in target.convs:
            in_head = index + 1 in source.heads and index + 1 in target.heads
            same_kernel = source.kernel_shape(index)[in_head:] == target.kernel_shape(index)[in_head:]
            if not same_kernel or source.convs[index].batch_norm != target.convs[index].batch_norm:
                break
            shared.append(index)
        elif theirs != ours:
            break
    return shared


def _head_rows(source: Architecture, names: Sequence[str | None], model: Network, head: int) -> dict[int, int]:
    """For each filter of the model's head that has a counterpart, the source's filter."""
    theirs, ours = source.heads[head], model.architecture.heads[head]
    fields = {field: field for field in range(5)}
    if list(names) == model.names:
        labels = dict(enumerate(range(len(names))))
    else:
        known = {name: label for label, name in enumerate(names) if name != str(label)}  # a number is no name
        labels = {label: known[name] for label, name in enumerate(model.names) if name in known}
    fields |= {5 + label: 5 + counterpart for label, counterpart in labels.items()}
    return {
        anchor * (5 + len(model.names)) + field: anchor * (5 + len(names)) + counterpart
        for anchor in range(min(len(theirs.anchors), len(ours.anchors)))
        for field, counterpart in fields.items()
    }


@torch.no_grad()
def _copy_block(state: Mapping[str, Tensor], model: Network, index: int, rows: dict[int, int] | None) -> None:
    for key, tensor in model.blocks[index].state_dict(prefix=f"blocks.{index}.").items():
        if rows is None or tensor.ndim == 0:
            tensor.copy_(state[key])
        else:
            tensor[list(rows)] = state[key][list(rows.values())].to(tensor)
