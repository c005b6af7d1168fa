"""Argument checks, shared by the kernels and the reference."""

import operator
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from yolo_cuda.common.spec import MAX_HEADS, HeadSpec
from yolo_cuda.utils.errors import InputError

FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
PADDING_IMAGE = -1

Classes = Iterable[int] | Tensor | int | None


def real_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type of the arithmetic and the results for inputs of `dtype`."""
    return torch.float64 if dtype is torch.float64 else torch.float32


def check_float_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, got {value.dtype}")


def _check_head_shapes(
    name: str, heads: Sequence[Tensor], anchor_counts: Sequence[int], num_classes: int
) -> list[torch.Size]:
    """Returns the shapes, which are slow to ask for again."""
    if isinstance(heads, Tensor):
        raise TypeError(f"{name} must be a list with one tensor for each head, got a single tensor")
    if len(heads) != len(anchor_counts):
        raise ValueError(f"{name} must hold {len(anchor_counts)} tensors, one for each stride, got {len(heads)}")
    channels, first, shapes = 5 + num_classes, heads[0], []
    for index, head in enumerate(heads):
        if not isinstance(head, Tensor) or (own_dtype := head.dtype) not in FLOATS:
            check_float_tensor(f"{name}[{index}]", head)
        shape, anchors = head.shape, anchor_counts[index]
        planar = len(shape) == 4 and shape[1] == anchors * channels
        if not planar and not (len(shape) == 5 and shape[1] == anchors and shape[4] == channels):
            raise ValueError(
                f"{name}[{index}] has shape {list(shape)}, expected [B, {anchors * channels}, gh, gw] or "
                f"[B, {anchors}, gh, gw, {channels}] for {anchors} anchors and {num_classes} classes"
            )
        if index == 0:
            batch, dtype, device = shape[0], own_dtype, head.device
        elif shape[0] != batch:
            raise ValueError(f"{name}[{index}] has batch size {shape[0]}, expected {batch} like {name}[0]")
        elif own_dtype is not dtype:
            raise TypeError(f"{name}[{index}] is {head.dtype}, expected {first.dtype} like {name}[0]")
        elif head.device != device:
            raise ValueError(f"{name}[{index}] is on {head.device}, expected {first.device} like {name}[0]")
        if shape[2] == 0 or shape[3] == 0:
            raise ValueError(f"{name}[{index}] has shape {list(shape)}, expected a grid of at least one cell")
        shapes.append(shape)
    return shapes


def check_heads(heads: Sequence[Tensor], spec: HeadSpec) -> tuple[float, float]:
    """Returns the input's height and width."""
    if not isinstance(spec, HeadSpec):
        raise TypeError(f"spec must be a HeadSpec, got {type(spec).__name__}")
    shapes = _check_head_shapes("heads", heads, tuple(map(len, spec.anchors)), spec.num_classes)
    for index, stride in enumerate(spec.strides):
        shape = shapes[index]
        if index == 0:
            height, width = shape[2] * stride, shape[3] * stride
        elif shape[2] * stride != height or shape[3] * stride != width:
            raise ValueError(
                f"heads[{index}] is a {shape[2]}x{shape[3]} grid at stride {stride}, but heads[0] stands for a "
                f"{height}x{width} input; expected the heads in the order of spec.strides, {spec.strides}"
            )
    return height, width


def check_predictions(heads: Sequence[Tensor], anchors: Tensor, num_classes: int, balance: Sequence[float]) -> None:
    """For the adapters' loss, whose anchors are a tensor."""
    shape = anchors.shape
    if len(shape) != 3 or not 1 <= shape[0] <= MAX_HEADS or shape[1] < 1 or shape[2] != 2:
        raise ValueError(
            f"the model's anchors have shape {list(shape)}, expected [heads, A, 2] with 1 to {MAX_HEADS} heads"
        )
    if num_classes < 1:
        raise ValueError(f"num_classes must be at least 1, got {num_classes}")
    if len(balance) < shape[0]:
        raise ValueError(f"balance has {len(balance)} weights, expected one for each of {shape[0]} heads")
    _check_head_shapes("predictions", heads, [shape[1]] * shape[0], num_classes)


def check_target_shape(targets: Tensor, device: torch.device | None = None) -> None:
    check_float_tensor("targets", targets)
    if targets.dim() != 2 or targets.shape[1] != 6:
        raise ValueError(f"targets has shape {list(targets.shape)}, expected [T, 6]: image, class, cx, cy, w, h")
    if device is not None and not targets.is_cpu and targets.device != device:
        raise ValueError(f"targets is on {targets.device}, expected the CPU or the heads' device, {device}")


def target_faults(targets: Tensor, batch_size: int, num_classes: int) -> dict[str, Tensor]:
    """Each thing that can be wrong with a row, and a mask of the rows that it is wrong with."""
    image, label, box = targets[:, 0], targets[:, 1], targets[:, 2:]
    faults = {
        "it holds a NaN": targets.isnan().any(1),
        "the image index must be a whole number below the batch size, {batch_size}, or -1 for padding": (
            (image < 0) | (image >= batch_size) | (image != image.floor())
        ),
        "the class must be a whole number from 0 to {last_class}": (
            (label < 0) | (label >= num_classes) | (label != label.floor())
        ),
        "the width or height is negative": (box[:, 2:] < 0).any(1),
        "a coordinate is outside [-1, 2]; cx, cy, w, h must be fractions of the input size, not pixels": (
            ((box < -1) | (box > 2)).any(1)
        ),
    }
    return {cause: rows & (image != PADDING_IMAGE) for cause, rows in faults.items()}


def check_target_values(targets: Tensor, batch_size: int, num_classes: int) -> None:
    targets = targets.detach().to("cpu", real_dtype(targets.dtype))
    faults = target_faults(targets, batch_size, num_classes)
    found = torch.stack(list(faults.values()), dim=1).nonzero()
    if len(found):
        row, kind = found[0].tolist()
        values = ", ".join(f"{value:g}" for value in targets[row].tolist())
        cause = list(faults)[kind].format(batch_size=batch_size, last_class=num_classes - 1)
        raise ValueError(f"targets row {row} is [{values}]: {cause}")


def check_thresholds(conf_thres: float, iou_thres: float, max_det: int, max_det_range: range | None = None) -> None:
    """`max_det_range` is for callers that cannot take every `max_det` from 0 up."""
    if not 0 <= conf_thres <= 1:
        raise InputError(f"conf_thres must be from 0 to 1, got {conf_thres}")
    if not 0 <= iou_thres <= 1:
        raise InputError(f"iou_thres must be from 0 to 1, got {iou_thres}")
    if max_det_range is not None and operator.index(max_det) not in max_det_range:
        raise InputError(f"max_det must be from {max_det_range[0]:,} to {max_det_range[-1]:,}, got {max_det}")
    if operator.index(max_det) < 0:
        raise InputError(f"max_det must not be negative, got {max_det}")


def class_list(classes: Classes, num_classes: int | None = None) -> list[int] | None:
    """`classes` as a list. With `num_classes`, a class that the model does not have is an error."""
    if classes is None:
        return None
    values = classes.tolist() if isinstance(classes, Tensor) else classes
    listed = list(values) if isinstance(values, Iterable) else [values]
    if any(isinstance(value, str) or value != int(value) for value in listed):
        raise ValueError(f"classes must be class numbers, got {listed}")
    if num_classes is not None and not all(0 <= value < num_classes for value in listed):
        raise ValueError(f"classes must be from 0 to {num_classes - 1}, got {listed}")
    return [int(value) for value in listed]
