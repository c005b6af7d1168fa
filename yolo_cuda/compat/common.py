"""What the adapters share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yolo_cuda.common.checks import check_float_tensor, real_dtype


def first_prediction(prediction: Tensor | Sequence[Any], expected_shape: str) -> Tensor:
    """The decoded rows, which a model in validation mode returns at the head of a tuple."""
    rows: Any = prediction[0] if isinstance(prediction, list | tuple) else prediction
    check_float_tensor("prediction", rows)
    if rows.dim() != 3:
        raise ValueError(f"prediction has shape {list(rows.shape)}, expected {expected_shape}")
    return rows


def with_labels(rows: Tensor, labels: Sequence[Tensor] | None, num_classes: int, first_class: int) -> Tensor:
    """Appends each image's known boxes, `[n, 5]` of class, cx, cy, w, h, as rows of full confidence."""
    if labels is None or not any(len(known) for known in labels):
        return rows
    if len(labels) != len(rows):
        raise ValueError(f"labels must hold one tensor for each of {len(rows)} images, got {len(labels)}")
    added = rows.new_zeros((len(rows), max(map(len, labels)), rows.shape[2]), dtype=real_dtype(rows.dtype))
    all_classes = torch.arange(num_classes, device=rows.device)
    for room, known in zip(added, labels, strict=True):
        if count := len(known):
            room[:count, :4] = known[:, 1:5]
            room[:count, 4:first_class] = 1
            room[:count, first_class : first_class + num_classes] = known[:, :1].to(all_classes) == all_classes
    return torch.cat((rows, added), dim=1)


def unwrapped(model: Any) -> Any:
    return model.module if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) else model
