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
    """For one head, over all rows."""

    assigned: Tensor  # [T]
    owns: Tensor  # [T]
    place: tuple[Tensor, Tensor, Tensor, Tensor]  # image, anchor, line, column; each [T]
    classes: Tensor  # [T, C]: true for each class of an owner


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


def assign(rows: Rows, spec: HeadSpec, batch_size: int, image_size: tuple[float, float]) -> list[Assignment]:
    height, width = image_size
    box = rows.box.float()
    # argmax takes the first of equals: the smaller anchor, and then the finer head.
    ranked = sorted(
        (w * h, spec.strides[head], head, anchor, w, h)
        for head, anchors in enumerate(spec.anchors)
        for anchor, (w, h) in enumerate(anchors)
    )
    anchor_sides = constant([entry[4:] for entry in ranked], box)
    sides = (box[:, 2:] * constant([width, height], box))[:, None]
    shared = area(torch.minimum(sides, anchor_sides))
    best = (shared / (area(sides) + area(anchor_sides) - shared)).argmax(1)
    best_head, best_anchor = constant([entry[2:4] for entry in ranked], rows.image)[best].unbind(1)

    assignments = []
    for head, stride in enumerate(spec.strides):
        lines, columns, anchors = round(height / stride), round(width / stride), len(spec.anchors[head])
        assigned = rows.used & (best_head == head)
        anchor = torch.where(assigned, best_anchor, 0)
        line = (box[:, 1] * lines).floor().long().clamp(0, lines - 1)
        column = (box[:, 0] * columns).floor().long().clamp(0, columns - 1)
        slot = ((rows.image * anchors + anchor) * lines + line) * columns + column
        owner = last_row_in_slot(slot, assigned, batch_size * anchors * lines * columns)
        same_object = assigned & (rows.box == rows.box[owner]).all(1)
        votes = box.new_zeros((len(box), spec.num_classes))
        votes = votes.index_put((owner, rows.label), same_object.float(), accumulate=True)
        owns = owner == torch.arange(len(box), device=box.device)
        assignments.append(Assignment(assigned, owns, (rows.image, anchor, line, column), votes > 0))
    return assignments
