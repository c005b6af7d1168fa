"""`v8DetectionLoss`'s methods on the fused kernels, in the forms that ultralytics' releases give them.

They take the loss object as an argument, which may be ultralytics' own or the adapter, and read its options at every
call.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from yolo_cuda.common.task_aligned import TaskAlignedRecipe, cell_centres, second_stride
from yolo_cuda.compat.double_backward import allow_double_backward, task_aligned_twin
from yolo_cuda.ops.task_aligned import task_aligned_loss
from yolo_cuda.reference.boxes import corners

# Sides shorter than this stride are widened to the second one. Each type lists the latest release's form first.
SmallBoxes = Literal["second_stride", "first_stride", "unchanged"]
# The loss as its three parts, with a dict or a tensor of them for the log; or as their sum, with the tensor.
Returns = Literal["dict", "tensor", "sum"]


def _as_dict(preds: Any, reg_max: int) -> Mapping[str, Any]:
    """The training outputs as 8.4 gives them. 8.3 gives a `[B, 4*R+C, gh, gw]` tensor for each head."""
    if isinstance(preds, tuple):
        preds = preds[1]
    if isinstance(preds, Mapping):
        return preds
    channels = torch.cat([head.flatten(2) for head in preds], dim=2)
    boxes, scores = channels.split((4 * reg_max, channels.shape[1] - 4 * reg_max), dim=1)
    return {"boxes": boxes, "scores": scores, "feats": preds}


@dataclass(frozen=True)
class FusedLoss:
    """The loss of one release, for heads of these strides."""

    strides: tuple[float, ...]  # the loss object's are on its device, and reading them would sync
    small_boxes: SmallBoxes
    returns: Returns

    def loss(self, criterion: Any, preds: Any, batch: Mapping[str, Any]) -> tuple[Tensor, Any]:
        """The weighted loss times the batch size, and its parts for the log."""
        preds = _as_dict(preds, criterion.reg_max)
        parts, _ = self._compute(criterion, preds, _target_rows(batch))
        loss = parts.sum() if self.returns == "sum" else parts
        return loss * preds["scores"].shape[0], self._logged(criterion, parts)

    def get_assigned_targets_and_loss(
        self, criterion: Any, preds: Mapping[str, Any], batch: Mapping[str, Any]
    ) -> tuple[tuple[Tensor, ...], Tensor, Any]:
        """What the segment and pose losses build on: the assignment, the weighted parts, and those for the log."""
        targets, scores = _target_rows(batch), preds["scores"]
        parts, assigned = self._compute(criterion, preds, targets)
        targets = targets.to(scores.device, torch.float32, non_blocking=targets.is_cpu)
        height, width = self._image_size(preds)
        pixels = torch.stack((targets[:, 2::2] * width, targets[:, 3::2] * height), dim=2).flatten(1)
        numbers, boxes = _per_image(targets[:, 0], corners(pixels), assigned)
        centres, strides = cell_centres(_grids(preds), self.strides, preds["feats"][0])
        return (assigned >= 0, numbers, boxes, centres, strides), parts, self._logged(criterion, parts)

    def _image_size(self, preds: Mapping[str, Any]) -> tuple[int, int]:
        lines, columns = preds["feats"][0].shape[2:]
        return lines * int(self.strides[0]), columns * int(self.strides[0])

    def _compute(self, criterion: Any, preds: Mapping[str, Any], targets: Tensor) -> tuple[Tensor, Tensor]:
        assigner, gains = criterion.assigner, criterion.hyp
        second_topk, widen_to = getattr(assigner, "topk2", assigner.topk), second_stride(self.strides)
        widen_below = {"second_stride": widen_to, "first_stride": self.strides[0], "unchanged": 0.0}
        recipe = TaskAlignedRecipe(
            strides=self.strides,
            topk=assigner.topk,
            second_topk=None if second_topk == assigner.topk else second_topk,
            alpha=float(assigner.alpha),
            beta=float(assigner.beta),
            epsilon=float(assigner.eps),
            widen_below=widen_below[self.small_boxes],
            widen_to=widen_to,
            box_weight=float(gains.box),
            cls_weight=float(gains.cls),
            dfl_weight=float(gains.dfl),
        )
        size, grids = self._image_size(preds), _grids(preds)
        if grids != recipe.grids(*size):
            raise ValueError(f"the heads' grids are {grids}, expected {recipe.grids(*size)} at strides {self.strides}")
        weights = getattr(criterion, "class_weights", None)
        _, parts, assigned, _ = task_aligned_loss(preds["boxes"], preds["scores"], targets, size, recipe, weights)
        allow_double_backward(parts, task_aligned_twin)
        return parts.float(), assigned  # as the original does for a float64 model

    def _logged(self, criterion: Any, parts: Tensor) -> Any:
        parts = parts.detach()
        # The segment and pose losses have more names, and ignore this.
        return dict(zip(criterion.loss_names, parts.unbind(), strict=False)) if self.returns == "dict" else parts


def _grids(preds: Mapping[str, Any]) -> list[tuple[int, int]]:
    return [(head.shape[2], head.shape[3]) for head in preds["feats"]]


def _target_rows(batch: Mapping[str, Any]) -> Tensor:
    return torch.column_stack((batch["batch_idx"], batch["cls"], batch["bboxes"]))


def _per_image(images: Tensor, boxes: Tensor, assigned: Tensor) -> tuple[Tensor, Tensor]:
    """For each cell, its box's number within its image, and that box. A background cell gets the image's first."""
    images, order = images.sort(stable=True)
    starts = torch.searchsorted(images, torch.arange(len(assigned) + 1, device=images.device))[:, None]
    places = pad(order.argsort(), (0, 1))[assigned]  # in the sorted rows
    numbers = torch.where(assigned >= 0, places - starts[:-1], 0)
    has_boxes = starts[1:] > starts[:-1]
    return numbers, pad(boxes[order], (0, 0, 0, 1))[torch.where(has_boxes, starts[:-1] + numbers, -1)]
