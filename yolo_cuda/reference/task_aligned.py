"""The task-aligned loss. Unlike the kernels, it builds boxes × cells matrices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot, pad

from yolo_cuda.common.checks import check_target_shape, real_dtype
from yolo_cuda.common.task_aligned import (
    TaskAlignedLossBase,
    TaskAlignedResult,
    cell_centres,
    check_inputs,
    prepare_class_weights,
)
from yolo_cuda.reference.assignment import Rows, screen_targets
from yolo_cuda.reference.boxes import corners, iou_score
from yolo_cuda.reference.constants import constant
from yolo_cuda.reference.loss import cross_entropy

_IOU_EPSILON = 1e-7


def _distances_to(box: Tensor, centres: Tensor, strides: Tensor) -> Tensor:
    """Left, top, right and bottom, in strides, from a box's corners in pixels."""
    return torch.cat((centres - box[..., :2] / strides, box[..., 2:] / strides - centres), dim=-1)


def _complete_iou(predicted: Tensor, truth: Tensor) -> Tensor:
    """Of boxes given by their distances from one centre."""

    def box(distances: Tensor) -> Tensor:
        near, far = distances.chunk(2, dim=-1)
        width, height = (near + far).unbind(-1)
        return torch.cat(((far - near) / 2, torch.stack((width, height + _IOU_EPSILON), dim=-1)), dim=-1)

    return iou_score("ciou", box(predicted), box(truth), _IOU_EPSILON)


def _best(ranks: Tensor, count: int) -> Tensor:
    """A mask of each box's best cells: compared in float32, the lower index on a tie, and never one of rank 0."""
    ranks = ranks.float()
    best = ranks.argsort(dim=1, descending=True, stable=True)[:, :count]
    return torch.zeros_like(ranks, dtype=torch.bool).scatter(1, best, True) & (ranks != 0)


class TaskAlignedLoss(TaskAlignedLossBase):
    """The twin of `yolo_cuda.TaskAlignedLoss`."""

    def forward(self, boxes: Tensor, scores: Tensor, targets: Tensor, image_size: Sequence[int]) -> TaskAlignedResult:
        recipe = self._recipe()
        check_inputs(boxes, scores, image_size, recipe)
        check_target_shape(targets, scores.device)
        (batch, classes, _), real = scores.shape, real_dtype(scores.dtype)
        # A last row of padding stands in wherever a cell is assigned to row -1.
        rows = screen_targets(pad(targets.to(real), (0, 0, 0, 1), value=-1), batch, classes, scores.device)
        logits, bin_logits = scores.to(real).mT, boxes.to(real).mT.unflatten(2, (4, -1))
        bins = torch.arange(bin_logits.shape[3], device=boxes.device)
        predicted = (bin_logits.softmax(3) * bins).sum(3) if len(bins) > 1 else bin_logits[..., 0]
        centres, strides = cell_centres(recipe.grids(*image_size), recipe.strides, logits)
        size = constant([image_size[1], image_size[0]] * 2, logits)
        true_boxes = corners(rows.box * size)

        with torch.no_grad():
            candidates = self._candidates(rows, size, centres * strides)
            # One more image, so that unused rows have one to point at even in an empty batch.
            sides, class_logits = (pad(values, (0, 0, 0, 0, 0, 1)) for values in (predicted, logits))
            overlaps = _complete_iou(sides[rows.image], _distances_to(true_boxes[:, None], centres, strides))
            overlaps = torch.where(candidates, overlaps.clamp(min=0), 0)
            ranks = class_logits[rows.image, :, rows.label].sigmoid() ** self.alpha * overlaps**self.beta
            assigned, target_scores = self._assign(rows, batch, overlaps, torch.where(overlaps == 0, 0, ranks))

        matched = assigned >= 0
        truth = _distances_to(true_boxes[assigned], centres, strides)
        box_loss = 1 - _complete_iou(torch.where(matched[..., None], predicted, 1), truth)
        class_loss = cross_entropy(logits, one_hot(rows.label[assigned], classes) * target_scores[..., None])
        if (weights := prepare_class_weights(self.class_weights, scores)) is not None:
            class_loss = class_loss * weights
        if len(bins) > 1:
            shares = (1 - (bins - truth.clamp(0, len(bins) - 1 - 0.01)[..., None]).abs()).clamp(min=0)
            side_loss = -(shares * bin_logits.log_softmax(3)).sum(3)
        else:
            side_loss = (predicted - truth).abs() * strides / size

        sums = ((box_loss * target_scores).sum(), class_loss.sum(), (side_loss.mean(2) * target_scores).sum())
        box, cls, dfl = (part / target_scores.sum().clamp(min=1) + rows.poison for part in sums)
        total = self.box_weight * box + self.cls_weight * cls + self.dfl_weight * dfl
        return TaskAlignedResult(total, box, cls, dfl, assigned, target_scores)

    def _candidates(self, rows: Rows, size: Tensor, centres: Tensor) -> Tensor:
        """`[T, N]`: the centres strictly inside each widened box, decided in float32 as ultralytics does."""
        edges = corners(rows.box.float() * size.float())
        low, high = edges[:, None].chunk(2, dim=2)
        if self.widen_below > 0:
            middle, sides = (low + high) / 2, torch.where(high - low < self.widen_below, self.widen_to, high - low)
            low, high = middle - sides / 2, middle + sides / 2
        return ((low < centres) & (centres < high)).all(2) & (rows.used & (edges.sum(1) > 0))[:, None]

    def _assign(self, rows: Rows, batch: int, overlaps: Tensor, ranks: Tensor) -> tuple[Tensor, Tensor]:
        """Each cell's row or -1, and its target score, both `[B, N]`, from `[T, N]` overlaps and ranks."""
        row = torch.arange(len(ranks), device=ranks.device)[:, None]

        def over_images(values: Tensor, reduction: str, start: float) -> Tensor:
            initial = values.new_full((batch + 1, values.shape[1]), start)
            return initial.scatter_reduce(0, rows.image[:, None].expand_as(values), values, reduction)

        taken = _best(ranks, self.topk)
        closeness = overlaps.float().nan_to_num(nan=math.inf)
        is_closest = closeness == over_images(closeness, "amax", 0)[rows.image]
        closest = over_images(torch.where(is_closest, row, len(row)), "amin", len(row))
        matches = torch.where(over_images(taken.long(), "sum", 0)[rows.image] > 1, closest[rows.image] == row, taken)
        if self.second_topk is not None:
            matches = _best(torch.where(matches, ranks, 0), self.second_topk)

        ranks, overlaps = torch.where(matches, ranks, 0), torch.where(matches, overlaps, 0)
        scores = ranks * overlaps.amax(1, keepdim=True) / (ranks.amax(1, keepdim=True) + self.epsilon)
        assigned = over_images(torch.where(matches, row, -1), "amax", -1)
        return assigned[:batch], over_images(torch.where(matches, scores, 0), "sum", 0)[:batch]
