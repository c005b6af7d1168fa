"""The YOLOv3 loss."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from yolo_cuda.common.checks import check_heads, check_target_shape, real_dtype
from yolo_cuda.common.loss_options import YoloLossBase
from yolo_cuda.common.results import Loss
from yolo_cuda.reference.assignment import Assignment, Rows, assign, screen_targets
from yolo_cuda.reference.boxes import area, corners, iou, iou_score
from yolo_cuda.reference.constants import constant
from yolo_cuda.reference.decoding import by_anchor, centre_offsets, decode_boxes, side_factors


def cross_entropy(logits: Tensor, target: Tensor, positive_weight: float = 1.0) -> Tensor:
    return -positive_weight * target * logsigmoid(logits) - (1 - target) * logsigmoid(-logits)


class YoloLoss(YoloLossBase):
    """The twin of `yolo_cuda.YoloLoss`."""

    def forward(self, heads: Sequence[Tensor], targets: Tensor) -> Loss:
        size = check_heads(heads, self.spec)
        batch, device = heads[0].shape[0], heads[0].device
        check_target_shape(targets, device)
        rows = screen_targets(targets.to(real_dtype(heads[0].dtype)), batch, self.spec.num_classes, device)

        parts = []
        for head, assignment in enumerate(assign(rows, self.spec, batch, size, self.anchor_thresh)):
            logits = by_anchor(heads[head], self.spec.num_classes)
            owned = torch.where(assignment.owns[:, None], logits[assignment.place], 0)
            box = (self._box_loss(owned, head, assignment, size) * assignment.owns).sum()
            cls = (self._class_loss(owned, assignment).sum(1) * assignment.owns).sum()
            parts.append(torch.stack((box, self._objectness_loss(logits, head, rows, assignment, size), cls)))
        sums = torch.stack(parts).sum(0) / max(batch, 1)
        box, obj, cls = (sums[part] + rows.poison for part in range(3))
        return Loss(self.box_weight * box + self.obj_weight * obj + self.cls_weight * cls, box, obj, cls)

    def _box_loss(self, logits: Tensor, head: int, at: Assignment, size: tuple[float, float]) -> Tensor:
        """For each entry. Boxes are in cells, from the corner of the entry's cell."""
        spec, stride = self.spec, self.spec.strides[head]
        _, anchor, line, column = at.place
        grid = constant([size[1] / stride, size[0] / stride], logits)
        true_centre, true_sides = at.box[:, :2] * grid - torch.stack((column, line), dim=1), at.box[:, 2:] * grid
        anchor_sides = constant(spec.anchors[head], logits)[anchor] / stride
        centre = centre_offsets(logits, spec.scale_xy[head])
        if self.box_loss == "mse":
            log_sides = logits[:, 2:4] if spec.wh == "exp" else 2 * (math.log(2) + logsigmoid(logits[:, 2:4]))
            errors = torch.cat((centre - true_centre, log_sides - (true_sides.log() - anchor_sides.log())), dim=1)
            loss = errors.square().sum(1) / 2
        else:
            box = torch.cat((centre, side_factors(logits, spec.wh) * anchor_sides), dim=1)
            loss = 1 - iou_score(self.box_loss, box, torch.cat((true_centre, true_sides), dim=1))
        return (2 - area(at.box[:, 2:]).clamp(max=1)) * loss

    def _class_loss(self, logits: Tensor, at: Assignment) -> Tensor:
        smoothing = self.label_smoothing
        target = at.classes.to(logits.dtype) * (1 - smoothing) + smoothing / self.spec.num_classes
        return cross_entropy(logits[:, 5:], target)

    def _objectness_loss(
        self, logits: Tensor, head: int, rows: Rows, at: Assignment, size: tuple[float, float]
    ) -> Tensor:
        objectness = logits[..., 4]
        nothing = torch.zeros_like(objectness, memory_format=torch.contiguous_format)
        owned = nothing.index_put(at.place, at.owns.to(logits.dtype), accumulate=True) > 0

        predicted = corners(decode_boxes(logits.detach(), self.spec, head))
        truth = corners(rows.box * constant([size[1], size[0]] * 2, logits))[:, None, None, None]
        counted = (at.assigned if self.ignore_scope == "head" else rows.used)[:, None, None, None]
        overlaps = counted & (iou(predicted[rows.image], truth) >= self.ignore_thresh)
        ignored = nothing.index_add(0, rows.image, overlaps.to(logits.dtype)) > 0

        recipe = self._recipe()
        weight = torch.where(owned, nothing + recipe.owned_alpha, (nothing + recipe.other_alpha) * ~ignored)
        agreeing = torch.where(owned, objectness, -objectness)
        # |y - σ(t)|^γ through its logarithm, whose gradient is finite also for γ < 1.
        focus = (self.focal_gamma * logsigmoid(-agreeing)).exp()
        return (weight * focus * -logsigmoid(agreeing)).sum()
