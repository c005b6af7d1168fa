"""Box geometry. Boxes lie along the last axis, and the other axes broadcast."""

import math

import torch
from torch import Tensor


def corners(boxes: Tensor) -> Tensor:
    """cx, cy, w, h to x1, y1, x2, y2."""
    centre, half = boxes[..., :2], boxes[..., 2:4] / 2
    return torch.cat((centre - half, centre + half), dim=-1)


def area(sides: Tensor) -> Tensor:
    return sides[..., 0] * sides[..., 1]


def intersection(a: Tensor, b: Tensor) -> Tensor:
    """Of boxes given by their corners."""
    return area((torch.minimum(a[..., 2:], b[..., 2:]) - torch.maximum(a[..., :2], b[..., :2])).clamp(min=0))


def hull_sides(a: Tensor, b: Tensor) -> Tensor:
    """The width and height of the smallest box around two that are given by their corners."""
    return torch.maximum(a[..., 2:], b[..., 2:]) - torch.minimum(a[..., :2], b[..., :2])


def iou(a: Tensor, b: Tensor) -> Tensor:
    """Of boxes given by their corners."""
    shared = intersection(a, b)
    return shared / (area(a[..., 2:] - a[..., :2]) + area(b[..., 2:] - b[..., :2]) - shared)


def distance_penalty(a: Tensor, b: Tensor, beta: float) -> Tensor:
    """What Darknet's DIoU-NMS takes off the IoU of boxes given by their corners."""
    offset = ((a[..., :2] + a[..., 2:]) - (b[..., :2] + b[..., 2:])) / 2
    ratio = offset.square().sum(-1) / hull_sides(a, b).square().sum(-1)
    return torch.where(ratio > 0, ratio**beta, 0)


def probiou(a: Tensor, b: Tensor, epsilon: float = 1e-7) -> Tensor:
    """Of rotated boxes, cx, cy, w, h, angle: 1 - the Hellinger distance of Gaussians with the boxes' moments."""
    moments_a, moments_b = _second_moments(a), _second_moments(b)
    moments = moments_a + moments_b
    (xx, yy, xy), (dx, dy) = moments.unbind(-1), (a[..., :2] - b[..., :2]).unbind(-1)
    of_centres = (xx * dy * dy + yy * dx * dx - 2 * xy * dx * dy) / (4 * (_determinant(moments) + epsilon))
    of_each = 4 * (_determinant(moments_a).clamp(min=0) * _determinant(moments_b).clamp(min=0)).sqrt()
    of_shapes = (_determinant(moments) / (of_each + epsilon) + epsilon).log() / 2
    bhattacharyya = (of_centres + of_shapes).clamp(min=epsilon)
    return 1 - (1 - (-bhattacharyya).exp() + epsilon).sqrt()


def _second_moments(boxes: Tensor) -> Tensor:
    """The variances in x and y and the covariance of a point that is uniform in a rotated box."""
    along, across = (boxes[..., 2:4].square() / 12).unbind(-1)
    cos, sin = boxes[..., 4].cos(), boxes[..., 4].sin()
    xx, yy = along * cos.square() + across * sin.square(), along * sin.square() + across * cos.square()
    return torch.stack((xx, yy, (along - across) * cos * sin), dim=-1)


def _determinant(moments: Tensor) -> Tensor:
    return moments[..., 0] * moments[..., 1] - moments[..., 2].square()


def iou_score(kind: str, box: Tensor, truth: Tensor, epsilon: float = 0.0) -> Tensor:
    """IoU, GIoU, DIoU or CIoU of boxes given as cx, cy, w, h."""
    # With the true centre as the origin, small boxes do not round away.
    origin = torch.nn.functional.pad(truth[..., :2], (0, 2))
    box, truth = box - origin, truth - origin
    a, b = corners(box), corners(truth)
    shared = intersection(a, b)
    union = area(box[..., 2:]) + area(truth[..., 2:]) - shared + epsilon
    overlap = shared / union
    if kind == "iou":
        return overlap
    hull = hull_sides(a, b)
    if kind == "giou":
        return overlap - 1 + union / (area(hull) + epsilon)
    diou = overlap - box[..., :2].square().sum(-1) / (hull.square().sum(-1) + epsilon)
    if kind == "diou":
        return diou
    v = (2 / math.pi * (torch.atan(box[..., 2] / box[..., 3]) - torch.atan(truth[..., 2] / truth[..., 3]))).square()
    alpha = torch.where(v > 0, v / ((1 - overlap).clamp(min=0) + v + epsilon), 0).detach()
    return diou - alpha * v
