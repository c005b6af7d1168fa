"""The loss behind the yolov5 and pytorchyolo adapters."""

from collections.abc import Sequence

import torch
from torch import Tensor

from yolo_cuda.common.checks import check_predictions, check_target_shape, real_dtype
from yolo_cuda.common.loss_options import RatioRecipe
from yolo_cuda.reference.assignment import Rows, last_row_in_slot, screen_targets
from yolo_cuda.reference.boxes import iou_score
from yolo_cuda.reference.constants import constant
from yolo_cuda.reference.decoding import by_anchor, centre_offsets, side_factors
from yolo_cuda.reference.loss import cross_entropy

_STEPS = ((0.0, 0.0), (-0.5, 0.0), (0.0, -0.5), (0.5, 0.0), (0.0, 0.5))  # own cell, left, above, right, below


def ratio_loss(
    heads: Sequence[Tensor], targets: Tensor, anchors: Tensor, num_classes: int, recipe: RatioRecipe
) -> tuple[Tensor, Tensor]:
    """The twin of `yolo_cuda.ops.loss.ratio_loss`."""
    check_predictions(heads, anchors, num_classes, recipe.balance)
    check_target_shape(targets, heads[0].device)
    rows = screen_targets(targets.to(real_dtype(heads[0].dtype)), len(heads[0]), num_classes, heads[0].device)
    anchors = anchors.to(heads[0].device, torch.float32)
    means = [
        _head_means(by_anchor(head, num_classes), rows, anchors[index], recipe) for index, head in enumerate(heads)
    ]
    box, obj, cls = torch.stack(means).unbind(1)
    balanced = obj * constant(recipe.balance[: len(heads)], obj)
    parts = torch.stack((recipe.box_gain * box.sum(), recipe.obj_gain * balanced.sum(), recipe.cls_gain * cls.sum()))
    total = (parts + rows.poison).sum(0, keepdim=True) * recipe.total_gain
    return total, torch.cat((parts + rows.poison, total, obj)).detach()


def _matches(rows: Rows, anchors: Tensor, lines: int, columns: int, recipe: RatioRecipe) -> tuple[Tensor, ...]:
    """The target row, anchor and cell (column, line) of each match, by step, then anchor, then row."""
    grid = constant([columns, lines], anchors)
    centres, ratios = rows.box[:, :2].float() * grid, rows.box[:, 2:].float() * grid / anchors[:, None]
    similar = rows.used & ((ratios < recipe.ratio_limit) & (1 / ratios < recipe.ratio_limit)).all(2)
    from_edges = torch.cat((centres, grid - centres), dim=1).T
    near = recipe.neighbours & (from_edges > 1) & (from_edges - from_edges.floor() < 0.5)
    step, anchor, row = (torch.cat((rows.used[None], near))[:, None] & similar).nonzero(as_tuple=True)
    cell = torch.minimum((centres[row] + constant(_STEPS, anchors)[step]).floor().clamp(min=0), grid - 1)
    return row, anchor, cell.long()


def _head_means(logits: Tensor, rows: Rows, anchors: Tensor, recipe: RatioRecipe) -> Tensor:
    _, count, lines, columns, channels = logits.shape
    num_classes = channels - 5
    row, anchor, cell = _matches(rows, anchors, lines, columns, recipe)
    slot = ((rows.image[row] * count + anchor) * lines + cell[:, 1]) * columns + cell[:, 0]
    logits = logits.flatten(0, 3)
    matched, matches = logits[slot], max(len(slot), 1)

    box = torch.cat((centre_offsets(matched, recipe.scale_xy), side_factors(matched, recipe.wh) * anchors[anchor]), 1)
    truth = rows.box[row] * constant([columns, lines] * 2, logits) - torch.nn.functional.pad(cell, (0, 2))
    score = iou_score("ciou", box, truth, recipe.epsilon)

    quality = 1 - recipe.iou_share + recipe.iou_share * score.detach().clamp(min=0)
    if not recipe.best_iou_wins:
        quality = quality[last_row_in_slot(slot, slot >= 0, len(logits))]
    objectness = logits.new_zeros(len(logits)).scatter_reduce(0, slot, quality, "amax")
    obj = _focal(logits[:, 4], objectness, recipe.obj_positive_weight, recipe.focal_gamma).mean()

    is_label = rows.label[row, None] == torch.arange(num_classes, device=row.device)
    classes = torch.where(is_label, constant(recipe.positive_target, logits), recipe.negative_target)
    cls = _focal(matched[:, 5:], classes, recipe.cls_positive_weight, recipe.focal_gamma).mean(1).sum() / matches
    return torch.stack(((1 - score).sum() / matches, obj, cls if num_classes > 1 else torch.zeros_like(cls)))


def _focal(logits: Tensor, target: Tensor, positive_weight: float, gamma: float) -> Tensor:
    entropy = cross_entropy(logits, target, positive_weight)
    if gamma <= 0:
        return entropy
    miss = target * (-logits).sigmoid() + (1 - target) * logits.sigmoid()
    return (0.75 - target / 2) * miss.clamp(min=torch.finfo(miss.dtype).tiny) ** gamma * entropy
