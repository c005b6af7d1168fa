"""Making, checking and converting targets: `[T, 6]` rows of image index, class, and cx, cy, w, h as fractions."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.common.checks import check_target_shape, check_target_values, real_dtype
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.reference.assignment import assign, screen_targets
from yolo_cuda.reference.constants import constant

ImageSize = int | Sequence[int] | Tensor


def targets_from_boxes(boxes_per_image: Iterable[Any], image_size: ImageSize) -> Tensor:
    """Makes targets from boxes in pixels.

    Args:
        boxes_per_image: For each image, an `[n, 5]` tensor, array or list of x1, y1, x2, y2, class.
        image_size: The input's `(H, W)`, or one number for both.

    Returns:
        float32 targets, on the boxes' device.
    """
    height, width = _height_and_width(image_size)
    targets, device = [], None
    for image, values in enumerate(boxes_per_image):
        boxes = _as_tensor(values).float()
        if boxes.numel() == 0:
            device = device if boxes.is_cpu else boxes.device
            continue
        if boxes.dim() != 2 or boxes.shape[1] != 5:
            raise ValueError(
                f"boxes_per_image[{image}] has shape {list(boxes.shape)}, expected [n, 5]: x1, y1, x2, y2, class"
            )
        low, high, label = boxes.split((2, 2, 1), dim=1)
        size = constant([width, height], boxes)
        targets.append(
            torch.cat((torch.full_like(label, image), label, (low + high) / 2 / size, (high - low) / size), 1)
        )
    return torch.cat(targets) if targets else torch.zeros((0, 6), dtype=torch.float32, device=device)


def check_targets(targets: Tensor, spec: HeadSpec, batch_size: int) -> None:
    """Raises a ValueError that names the first bad row and the cause. Syncs.

    Args:
        targets: `[T, 6]`, on any device.
        spec: Gives the number of classes.
        batch_size: The number of images.
    """
    check_target_shape(targets)
    check_target_values(targets, int(batch_size), spec.num_classes)


def encode_labels(
    targets: Tensor, spec: HeadSpec, batch_size: int, image_size: ImageSize, normalized: bool = False
) -> list[Tensor]:
    """Makes dense labels, in which each target has the anchor that `YoloLoss` gives it. Syncs.

    Args:
        targets: `[T, 6]`, on any device.
        spec: What the heads mean.
        batch_size: The number of images.
        image_size: The input's `(H, W)`, or one number for both.
        normalized: Whether boxes are fractions of the input size rather than pixels.

    Returns:
        `[B, gh, gw, A, 5+C]` for each head. An owned anchor holds cx, cy, w, h, 1, and an indicator for each class.
    """
    batch_size = int(batch_size)
    check_targets(targets, spec, batch_size)
    height, width = _height_and_width(image_size)
    if any(height % stride or width % stride for stride in spec.strides):
        raise ValueError(f"image_size must be a multiple of every stride in {spec.strides}, got {height}x{width}")
    rows = screen_targets(targets.to(real_dtype(targets.dtype)), batch_size, spec.num_classes, targets.device)
    boxes = rows.box if normalized else rows.box * constant([width, height] * 2, rows.box)
    labels = []
    for head, assignment in enumerate(assign(rows, spec, batch_size, (height, width))):
        grid = (int(height / spec.strides[head]), int(width / spec.strides[head]))
        dense = boxes.new_zeros((batch_size, *grid, len(spec.anchors[head]), 5 + spec.num_classes))
        image, anchor, line, column = (index[assignment.owns] for index in assignment.place)
        values = torch.cat((boxes, torch.ones_like(boxes[:, :1]), assignment.classes), dim=1)
        dense[image, line, column, anchor] = values[assignment.owns]
        labels.append(dense)
    return labels


def targets_from_labels(labels: Sequence[Any], spec: HeadSpec, normalized: bool = False) -> Tensor:
    """The inverse of `encode_labels`. Syncs.

    Args:
        labels: A `[B, gh, gw, A, 5+C]` tensor or array for each of `spec.strides`.
        spec: What the heads mean.
        normalized: Whether boxes are fractions of the input size rather than pixels.

    Returns:
        Targets by image, with a row for each class above 0.5 at each anchor that holds an object.
    """
    if len(labels) != len(spec.strides):
        raise ValueError(f"labels must hold {len(spec.strides)} arrays, one for each stride, got {len(labels)}")
    targets, sizes = [], set()
    for head, values in enumerate(labels):
        dense, expected = _as_tensor(values), (len(spec.anchors[head]), 5 + spec.num_classes)
        if dense.dim() != 5 or dense.shape[3:] != expected:
            raise ValueError(
                f"labels[{head}] has shape {list(dense.shape)}, expected [B, gh, gw, {expected[0]}, {expected[1]}]"
            )
        size = (dense.shape[2] * spec.strides[head], dense.shape[1] * spec.strides[head])
        sizes.add(size)
        places = dense[..., 4].nonzero()
        objects = dense[places.unbind(1)].to(real_dtype(dense.dtype))
        classes = objects[:, 5:] > 0.5
        if not classes.any(1).all():
            raise ValueError(f"labels[{head}] has an object without a class at {places[~classes.any(1)][0].tolist()}")
        index, label = classes.nonzero(as_tuple=True)
        boxes = objects[index, :4] if normalized else objects[index, :4] / constant(size * 2, objects)
        targets.append(torch.cat((places[index, :1], label[:, None], boxes), dim=1))
    if len(sizes) > 1:
        raise ValueError(
            f"labels stand for inputs of several sizes; expected the order of spec.strides, {spec.strides}"
        )
    rows = torch.cat(targets)
    return rows[rows[:, 0].argsort(stable=True)]


def _without_tensors(values: Any) -> Any:
    """Lists in place of tensors, which NumPy cannot read on a GPU, with a gradient or in bfloat16."""
    if isinstance(values, list | tuple):
        return [_without_tensors(value) for value in values]
    return values.tolist() if isinstance(values, Tensor) else values


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values
    # The copy has positive strides, which a flipped array does not.
    return torch.from_numpy(np.array(_without_tensors(values), dtype=np.float32))


def _height_and_width(image_size: ImageSize) -> tuple[int, int]:
    given = np.asarray(_without_tensors(image_size))
    sides = np.broadcast_to(given, 2) if given.ndim == 0 else given
    if sides.shape != (2,) or not (sides > 0).all():
        raise ValueError(f"image_size must be a positive number or (height, width), got {image_size}")
    return sides[0].item(), sides[1].item()
