"""Which anchor each target goes to. Shapes never depend on values, so nothing here syncs."""

from typing import NamedTuple

import torch
from torch import Tensor

from yolo_cuda.common.checks import PADDING_IMAGE, check_target_values, target_faults
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.reference.boxes import area
from yolo_cuda.reference.constants import constant


class Rows(NamedTuple):
    """Targets in which a harmless box stands in for each row that is not used."""

    used: Tensor  # [T]
    image: Tensor  # [T]
    label: Tensor  # [T]
    box: Tensor  # [T, 4]
    poison: Tensor  # NaN if any row is bad, else 0


class Assignment(NamedTuple):
    """For one head. An entry pairs a row with an anchor, and the last T entries pair each row with its best one."""

    assigned: Tensor  # [T]: the row's best anchor is in this head
    box: Tensor  # [entries, 4]
    owns: Tensor  # [entries]
    place: tuple[Tensor, Tensor, Tensor, Tensor]  # image, anchor, line, column; each [entries]
    classes: Tensor  # [entries, C]: true for each class of an owner


def screen_targets(targets: Tensor, batch_size: int, num_classes: int, device: torch.device) -> Rows:
    if targets.is_cpu and not torch.compiler.is_compiling():
        check_target_values(targets, batch_size, num_classes)
    # A clone is not pinned, so the caller may reuse its tensor at once although nothing waits for the GPU.
    targets = targets.detach().clone().to(device, non_blocking=True)
    bad = torch.stack(list(target_faults(targets, batch_size, num_classes).values())).any(0)
    used = ~bad & (targets[:, 0] != PADDING_IMAGE) & (targets[:, 4:] > 0).all(1)
    image, label = torch.where(used[:, None], targets[:, :2], 0).long().unbind(1)
    box = torch.where(used[:, None], targets[:, 2:], 0.5)
    return Rows(used, image, label, box, torch.where(bad.any(), torch.nan, 0.0))


def last_row_in_slot(slot: Tensor, present: Tensor, slots: int) -> Tensor:
    """For each row, the last of the present rows that share its slot; -1 if there is none."""
    rows = torch.where(present, torch.arange(len(slot), device=slot.device), -1)
    return slot.new_full((slots,), -1).scatter_reduce(0, slot, rows, "amax")[slot]


def assign(
    rows: Rows, spec: HeadSpec, batch_size: int, image_size: tuple[float, float], anchor_thresh: float = 1.0
) -> list[Assignment]:
    height, width = image_size
    # argmax takes the first of equals: the smaller anchor, and then the finer head.
    ranked = sorted(
        (w * h, spec.strides[head], head, anchor, w, h)
        for head, anchors in enumerate(spec.anchors)
        for anchor, (w, h) in enumerate(anchors)
    )
    sides = rows.box[:, 2:].float()
    anchor_sides = constant([entry[4:] for entry in ranked], sides)
    sides = (sides * constant([width, height], sides))[:, None]
    shared = area(torch.minimum(sides, anchor_sides))
    similarity = shared / (area(sides) + area(anchor_sides) - shared)
    best = similarity.argmax(1)

    # Each row comes once for every anchor, if others than its best may take it, and then for its best.
    others = torch.arange(len(ranked) if anchor_thresh < 1 else 0, device=best.device)[:, None]
    chosen = torch.cat((others.expand(-1, len(best)), best[None])).flatten()
    is_similar = (similarity.T[: len(others)] > anchor_thresh) & (others != best)
    used = torch.cat((is_similar & rows.used, rows.used[None])).flatten()
    row = torch.arange(len(best), device=best.device).repeat(len(others) + 1)
    image, label, box = rows.image[row], rows.label[row], rows.box[row]
    head_of, anchor_of = constant([entry[2:4] for entry in ranked], image).unbind(1)

    assignments = []
    for head, stride in enumerate(spec.strides):
        lines, columns, anchors = round(height / stride), round(width / stride), len(spec.anchors[head])
        matches = used & (head_of[chosen] == head)
        anchor = torch.where(matches, anchor_of[chosen], 0)
        line = (box[:, 1].float() * lines).floor().long().clamp(0, lines - 1)
        column = (box[:, 0].float() * columns).floor().long().clamp(0, columns - 1)
        slot = ((image * anchors + anchor) * lines + line) * columns + column
        owner = last_row_in_slot(slot, matches, batch_size * anchors * lines * columns)
        same_object = matches & (box == box[owner]).all(1)
        votes = sides.new_zeros((len(box), spec.num_classes))
        votes = votes.index_put((owner, label), same_object.float(), accumulate=True)
        owns = owner == torch.arange(len(box), device=box.device)
        assigned = rows.used & (head_of[best] == head)
        assignments.append(Assignment(assigned, box, owns, (image, anchor, line, column), votes > 0))
    return assignments
