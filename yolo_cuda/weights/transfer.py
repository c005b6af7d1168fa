"""Starts a new model from the weights of another, for fine-tuning."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from yolo_cuda.common.class_names import has_names, match_classes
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
        """Fills the layers that the two networks share. A head keeps its box and objectness filters.

        Args:
            model: The network to fill. Of its classes, those of `kept_classes` are filled too.

        Returns:
            The indices in `model.blocks` of the filled convolutions.
        """
        target = model.architecture
        source, shared = self._overlap(target)
        state = self.model.state_dict() if self.model else read_weights(self.path, source, last_layer=shared[-1])
        classes = self.kept_classes(model)
        for index in shared:
            rows = _head_rows(source, target, index + 1, classes) if index + 1 in target.heads else None
            _copy_block(state, model, index, rows)
        return shared

    def kept_classes(self, model: Network) -> dict[int, int]:
        """Says which classes `copy_into` fills.

        Args:
            model: The network to fill.

        Returns:
            For each of its labels that is filled, the label in these weights.
        """
        source, shared = self._overlap(model.architecture)
        names = self.model.names if self.model else [*map(str, range(source.num_classes))]
        if not any(index + 1 in model.architecture.heads for index in shared):
            return {}
        # Without names, only an equal count suggests that the classes are the same.
        if not (has_names(names) and has_names(model.names)) and len(names) != len(model.names):
            return {}
        return {ours: theirs for ours, theirs in enumerate(match_classes(model.names, names)) if theirs >= 0}

    def _overlap(self, target: Architecture) -> tuple[Architecture, list[int]]:
        """The network of these weights, and the convolutions that they can fill in `target`."""
        if self.model is None:
            return _infer_from_size(self.path, target)
        source = self.model.architecture
        shared = _shared_convs(source, target)
        if 2 * len(shared) < min(len(source.convs), len(target.convs)):
            raise InputError(f"{self.path}: these weights are for another network; only {len(shared)} layers match")
        return source, shared


def open_pretrained(weights: PathLike, cfg: PathLike | None = None) -> Pretrained:
    """Opens weights to start a model from.

    Args:
        weights: A checkpoint, Darknet weights, a backbone such as `darknet53.conv.74`, or an official name.
        cfg: The network of Darknet weights, as for `load`.
    """
    path = locate_weights(weights)
    if is_checkpoint(path):
        return Pretrained(path, read_checkpoint(path, extra_tensors=False).model)
    described = darknet_architecture(path, cfg, recognise(path))
    whole = described is not None and payload_bytes(described) == measure_weights(path)[1]
    return Pretrained(path, load(path, cfg) if whole else None)


def _infer_from_size(path: Path, target: Architecture) -> tuple[Architecture, list[int]]:
    """For a file that holds the target's first layers, or all of them for some number of classes."""
    header, size = measure_weights(path)
    ends = layer_ends(target)
    if size in ends.values():
        return target, [index for index, end in ends.items() if end <= size]
    one, two = (payload_bytes(target.adapted(count)) for count in (1, 2))
    more_classes, left_over = divmod(size - one, two - one)
    if left_over or not 0 <= more_classes < MAX_CLASSES:
        raise InputError(
            f"{path}: its {header + size} bytes are neither this model ({header + payload_bytes(target)} bytes), "
            "nor its first layers, nor the same model with other classes"
        )
    return target.adapted(1 + more_classes), list(ends)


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


def _head_rows(source: Architecture, target: Architecture, head: int, classes: dict[int, int]) -> dict[int, int]:
    """For each filter of the target's head that has a counterpart, the source's filter."""
    fields = {field: field for field in range(5)} | {5 + ours: 5 + theirs for ours, theirs in classes.items()}
    return {
        anchor * (5 + target.num_classes) + field: anchor * (5 + source.num_classes) + counterpart
        for anchor in range(min(len(source.heads[head].anchors), len(target.heads[head].anchors)))
        for field, counterpart in fields.items()
    }


@torch.no_grad()
def _copy_block(state: Mapping[str, Tensor], model: Network, index: int, rows: dict[int, int] | None) -> None:
    for key, tensor in model.blocks[index].state_dict(prefix=f"blocks.{index}.").items():
        if rows is None or tensor.ndim == 0:
            tensor.copy_(state[key])
        else:
            tensor[list(rows)] = state[key][list(rows.values())].to(tensor)
