"""Rotated boxes for the tests and benchmarks."""

import torch

from tests.cases import make_boxes


def make_rotated_boxes(count, arrangement="clustered", device="cpu"):
    """cx, cy, w, h, angle, and distinct scores. Neighbours point in about the same direction."""
    corners, scores = make_boxes(count, arrangement)
    centres = (corners[:, :2] + corners[:, 2:]) / 2
    angles = centres.sum(1, keepdim=True) / 300 + 0.1 * torch.randn(count, 1)
    return torch.cat((centres, corners[:, 2:] - corners[:, :2], angles), dim=1).to(device), scores.to(device)


def make_rotated_prediction(batch, rows, classes, device="cpu"):
    """An OBB model's `[B, 4+classes+1, rows]`. Centres are multiples of 1/8, which class offsets do not round."""
    boxes = torch.stack([make_rotated_boxes(rows)[0] for _ in range(batch)])
    boxes[..., :2] = (boxes[..., :2] * 8).round() / 8
    scores = torch.randperm(batch * rows * classes).view(batch, rows, classes) / (batch * rows * classes)
    return torch.cat((boxes[..., :4], scores**classes, boxes[..., 4:]), dim=2).mT.contiguous().to(device)
