"""The task-aligned loss, through its ultralytics adapter."""

import torch

from bench.case import DEVICE, FLOOR, LARGE_BATCH, ON_GPU, OURS, USUAL_DTYPE, Work, copy_of, group, rotation
from tests import peers
from tests.task_aligned_cases import make_outputs, make_rows, ultralytics_batch, ultralytics_model, ultralytics_preds
from yolo_cuda.compat.ultralytics import v8DetectionLoss

ULTRALYTICS = "ultralytics"


def loss(batch, boxes, size=640, classes=80, bins=16, largest=0.6, dtype=USUAL_DTYPE):
    """Forward and backward, under autocast where the inputs are in half precision."""
    model = ultralytics_model(classes, bins, device=DEVICE)

    def make():
        outputs = make_outputs(batch, (size, size), classes, bins, device=DEVICE, dtype=dtype)
        targets = make_rows(boxes, batch, classes, DEVICE, largest)
        return ultralytics_preds(*outputs, (size, size)), ultralytics_batch(targets)

    def with_backward(criterion):
        def step(preds, targets):
            with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                parts, _ = criterion(preds, targets)
            torch.autograd.grad(parts.sum(), (preds["boxes"], preds["scores"]))
            return parts.detach()

        return step

    inputs = rotation(make)
    moved = 2 * (inputs[0][0]["boxes"].nbytes + inputs[0][0]["scores"].nbytes)
    contenders = {
        OURS: lambda: with_backward(v8DetectionLoss(model, small_boxes="second_stride", returns="dict")),
        ULTRALYTICS: lambda: with_backward(peers.load("ultralytics").v8DetectionLoss(model)),
        FLOOR: lambda: copy_of(moved),
    }
    tolerance = 1e-4 if dtype == torch.float32 else 2e-2  # the original decodes and ranks in half precision
    return Work(inputs, contenders, tolerance=tolerance, moved_bytes=moved, capturable=(OURS, FLOOR))


def cases():
    base = {"batch": LARGE_BATCH, "boxes": 15}
    headline = [base, base | {"boxes": 100}, {"batch": 8, "boxes": 500}]
    wide = [
        base | {"classes": 1},
        base | {"bins": 1},
        base | {"largest": 1.0},
        base | {"dtype": torch.float32 if ON_GPU else torch.bfloat16},
        {"batch": 8 if ON_GPU else 1, "boxes": 15},
        {"batch": 2, "boxes": 15, "classes": 1203},
        {"batch": 1, "boxes": 2000, "size": 1280, "largest": 0.1},
    ]
    yield from group("v8DetectionLoss", loss, (ULTRALYTICS, FLOOR), headline, wide)
