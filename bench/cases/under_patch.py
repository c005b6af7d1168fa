"""Whole training steps of ultralytics' models, with and without `patch`.

Importing ultralytics changes the process, so this file's name puts it after the other cases.
"""

import copy
import tempfile
from functools import cache
from pathlib import Path

import torch

from bench.case import DEVICE, ON_GPU, OURS, STOCK, STOCK_CHANNELS_LAST, Work, group
from tests import peers
from tests.task_aligned_cases import make_rows, ultralytics_batch, ultralytics_model
from yolo_cuda.compat.patching import patch, unpatch


@cache
def settings_folder():
    folder = tempfile.TemporaryDirectory()
    peers.allow_import(Path(folder.name))
    return folder


def training_step(model, batch, size=640, boxes=15):
    """Forward, loss, backward and SGD. Like their trainer, it uses float16 and channels_last on a GPU only."""
    settings_folder()
    from ultralytics.nn.tasks import DetectionModel

    network = DetectionModel(f"{model}.yaml", verbose=False)
    network.args = ultralytics_model().args
    usual_layout = torch.channels_last if ON_GPU else torch.contiguous_format

    def trainer(patched, layout):
        patch("ultralytics", verbose=False) if patched else unpatch()
        own = copy.deepcopy(network).to(DEVICE).to(memory_format=layout).train()
        optimizer = torch.optim.SGD(own.parameters(), 1e-4, momentum=0.9, nesterov=True)

        def step(inputs):
            with torch.autocast(DEVICE.type, torch.float16, enabled=ON_GPU):
                parts, _ = own(inputs)
            parts.sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            return parts.detach()

        return step

    contenders = {
        OURS: lambda: trainer(True, usual_layout),
        STOCK: lambda: trainer(False, torch.contiguous_format),
        STOCK_CHANNELS_LAST: lambda: trainer(False, torch.channels_last),
    }
    images, targets = torch.rand(batch, 3, size, size, device=DEVICE), make_rows(boxes, batch, 80, DEVICE)
    inputs = [({"img": images, **ultralytics_batch(targets)},)]
    return Work(inputs, contenders, tolerance=2e-2 if ON_GPU else 1e-3, images=batch)


def cases():
    batch = 64 if ON_GPU else 8
    headline = [{"model": model, "batch": batch} for model in ("yolo11n", "yolov3-tiny")]
    wide = [{"model": "yolo26n", "batch": batch}, {"model": "yolo11n", "batch": 8, "boxes": 500}]
    yield from group("ultralytics training step", training_step, (STOCK, STOCK_CHANNELS_LAST), headline, wide)
