"""Making, checking and converting targets: `[T, 6]` rows of image index, class, and cx, cy, w, h as fractions."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.common.checks import check_target_shape, check_target_values, real_dtype
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.reference.assignment import assign, screen_targets

ImageSize = int | Sequence[int]


def targets_from_boxes(boxes_per_image: Iterable[Any], image_size: ImageSize) -> Tensor:
    """From one `[n, 5]` array of x1, y1, x2, y2, class in pixels for each image. `image_size` is `(H, W)`."""
    height, width = _height_and_width(image_size)
    targets = []
    for image, values in enumerate(boxes_per_image):
        boxes = _as_tensor(values).float()
        if boxes.numel() == 0:
            continue
        if boxes.dim() != 2 or boxes.shape[1] != 5:
            raise ValueError(
                f"boxes_per_image[{image}] has shape {list(boxes.shape)}, expected [n, 5]: x1, y1, x2, y2, class"
            )
        low, high, label = boxes.split((2, 2, 1), dim=1)
        size = boxes.new_tensor([width, height])
        targets.append(
            torch.cat((torch.full_like(label, image), label, (low + high) / 2 / size, (high - low) / size), 1)
        )
    return torch.cat(targets) if targets else torch.zeros((0, 6), dtype=torch.float32)


def check_targets(targets: Tensor, spec: HeadSpec, batch_size: int) -> None:
    """Raises a ValueError that names the first bad row and the cause. Syncs."""
    check_target_shape(targets)
    check_target_values(targets, batch_size, spec.num_classes)


def encode_labels(
    targets: Tensor, spec: HeadSpec, batch_size: int, image_size: ImageSize, normalized: bool = False
) -> list[Tensor]:
    """Dense labels, `[B, gh, gw, A, 5+C]` for each head.

    An owned anchor holds cx, cy, w, h in pixels (as fractions if `normalized`), 1, and an indicator for each class.
    """
    check_targets(targets, spec, batch_size)
    height, width = _height_and_width(image_size)
    if any(height % stride or width % stride for stride in spec.strides):
        raise ValueError(f"image_size must be a multiple of every stride in {spec.strides}, got {height}x{width}")
    rows = screen_targets(targets.to(real_dtype(targets.dtype)), batch_size, spec.num_classes, targets.device)
    boxes = rows.box if normalized else rows.box * rows.box.new_tensor([width, height] * 2)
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
    """The inverse of `encode_labels`: a row for each class above 0.5 at each anchor that holds an object. Syncs."""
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
        boxes = objects[index, :4] if normalized else objects[index, :4] / objects.new_tensor(size * 2)
        targets.append(torch.cat((places[index, :1], label[:, None], boxes), dim=1))
    if len(sizes) > 1:
        raise ValueError(
            f"labels stand for inputs of several sizes; expected the order of spec.strides, {spec.strides}"
        )
    rows = torch.cat(targets)
    return rows[rows[:, 0].argsort(stable=True)]


def _as_tensor(values: Any) -> Tensor:
    # The copy has positive strides, which a flipped array does not.
    return values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float32))


def _height_and_width(image_size: ImageSize) -> tuple[int, int]:
    sides = np.broadcast_to(image_size, 2) if np.ndim(image_size) == 0 else np.asarray(image_size)
    if sides.shape != (2,) or not (sides > 0).all():
        raise ValueError(f"image_size must be a positive number or (height, width), got {image_size}")
    return sides[0].item(), sides[1].item()
