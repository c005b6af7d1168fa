"""Inputs for the tests and benchmarks of the task-aligned loss."""

from types import SimpleNamespace

import torch

STRIDES = (8, 16, 32)
LAYOUTS = ["planar", "cells_first", "sliced", "batch_inside"]


def in_layout(values, layout):
    """`values` is [B, channels, N]; the result has the same values."""
    if layout == "cells_first":
        return values.mT.contiguous().mT
    if layout == "batch_inside":
        return values.transpose(0, 1).contiguous().transpose(0, 1)
    if layout == "sliced":
        batch, channels, cells = values.shape
        return values.new_full((batch, channels + 3, 2 * cells + 1), torch.nan)[:, 1:-2, 1::2].copy_(values)
    return values


def make_outputs(
    batch=2, size=(64, 96), classes=3, bins=16, strides=STRIDES, device="cpu", dtype=torch.float32, layout="planar"
):
    """Boxes and scores that require gradients. The boxes are a few strides wide, as a trained model's are."""
    cells = sum(-(-size[0] // stride) * -(-size[1] // stride) for stride in strides)
    boxes = torch.randn(batch, 4 * bins, cells) + 2 - torch.arange(bins).repeat(4)[:, None] / 2
    scores = 2 * torch.randn(batch, classes, cells) - 2
    return [in_layout(values.to(device, dtype), layout).requires_grad_() for values in (boxes, scores)]


def make_rows(per_image, batch=2, classes=3, device="cpu", largest=0.6):
    """Targets grouped by image, with sides from 2% of the input to `largest`."""
    count = batch * per_image
    sides = 0.02 * (largest / 0.02) ** (0.7 * torch.rand(count, 1) + 0.3 * torch.rand(count, 2))
    images, labels = torch.arange(batch).repeat_interleave(per_image)[:, None], torch.randint(classes, (count, 1))
    return torch.cat((images, labels, sides / 2 + (1 - sides) * torch.rand(count, 2), sides), dim=1).to(device)


def ultralytics_model(classes=3, bins=16, strides=STRIDES, device="cpu", **attributes):
    """What v8DetectionLoss reads of a model."""
    head = SimpleNamespace(stride=torch.tensor(strides, dtype=torch.float32, device=device), nc=classes, reg_max=bins)
    gains = SimpleNamespace(box=7.5, cls=0.5, dfl=1.5)
    return SimpleNamespace(model=[head], args=gains, parameters=lambda: iter([head.stride]), **attributes)


def ultralytics_preds(boxes, scores, size, strides=STRIDES, as_heads=False):
    """A model's training outputs: a dict as in 8.4, or a tensor for each head as in 8.3."""
    grids = [(size[0] // stride, size[1] // stride) for stride in strides]
    if not as_heads:
        return {"boxes": boxes, "scores": scores, "feats": [scores.new_empty(len(scores), 0, *grid) for grid in grids]}
    heads = torch.cat((boxes, scores), dim=1).split([lines * columns for lines, columns in grids], dim=2)
    return [head.unflatten(2, grid).contiguous() for head, grid in zip(heads, grids, strict=True)]


def ultralytics_batch(targets):
    return {"batch_idx": targets[:, 0], "cls": targets[:, 1:2], "bboxes": targets[:, 2:]}
