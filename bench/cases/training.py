"""Whole training steps beside stock PyTorch."""

import copy
import itertools
import tempfile
import time

import torch

import yolo_cuda as yc
from bench.case import COMPILED, DEVICE, FLOOR, ON_GPU, OURS, SIZE, STOCK, STOCK_CHANNELS_LAST, Case, Work, compiled
from bench.stock import with_stock_layers
from tests.cases import make_targets
from tests.conftest import find_real_data
from yolo_cuda.data.loader import Batch
from yolo_cuda.engine.training.distributed import process_group
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.utils.device import choose_precision


def synthetic_batch(spec, batch):
    images = torch.rand(batch, SIZE, SIZE, 3, device=DEVICE).permute(0, 3, 1, 2)
    return Batch(images, make_targets(spec, 8 * batch, batch, DEVICE))


def training_step(model, batch):
    """Forward, loss, backward and fused AdamW, in the mixed precision that `train` would choose."""
    torch.backends.cudnn.benchmark = True
    network, dtype = yc.YOLOv3(80, model), choose_precision(DEVICE, training=True)

    def trainer(model, criterion, layout=torch.channels_last, wrap=lambda function: function):
        model = model.to(DEVICE, memory_format=layout)
        optimizer, forward, criterion = torch.optim.AdamW(model.parameters(), fused=True), wrap(model), wrap(criterion)

        def step(images, targets):
            with torch.autocast(DEVICE.type, dtype, enabled=dtype != torch.float32):
                heads = forward(images.contiguous(memory_format=layout))
            assert heads[0].is_contiguous(memory_format=layout)
            total = criterion(heads, targets).total
            total.backward()
            optimizer.step()
            optimizer.zero_grad()
            return total.detach()

        return step

    def stock(**options):
        return trainer(with_stock_layers(network), yc.reference.YoloLoss(network.spec), **options)

    contenders = {
        OURS: lambda: trainer(copy.deepcopy(network), yc.YoloLoss(network.spec)),
        STOCK: lambda: stock(layout=torch.contiguous_format),
        STOCK_CHANNELS_LAST: stock,
        COMPILED: lambda: stock(wrap=compiled),
    }
    return Work([synthetic_batch(network.spec, batch)], contenders, tolerance=2e-2, images=batch, trains=True)


def training_from_jpeg(model, batch):
    """Seconds a step of `train` on BCCD, every photo decoded anew, against the same steps on one ready batch."""

    def from_files():
        with tempfile.TemporaryDirectory() as out:
            flags = {"model": model, "batch": batch, "size": (SIZE, SIZE), "epochs": 3, "val_every": 3, "cache_gb": 0}
            history = yc.train(find_real_data() / "bccd", out=out, quiet=True, **flags).history
        return batch / history[1]["images_per_second"]

    def ready_batches(steps=13):
        with process_group(None) as group:
            learner = Learner(yc.YOLOv3(3, model), Settings(batch=batch), group)
            batches = itertools.repeat(synthetic_batch(learner.model.spec, batch))
            for _ in range(2):  # the first round warms up
                started = time.perf_counter()
                torch.stack([learner.step(batches, 100, 1e-4) for _ in range(steps)]).cpu()
        return (time.perf_counter() - started) / steps

    contenders = {OURS: lambda: from_files, FLOOR: lambda: ready_batches}
    return Work([()], contenders, images=batch, times_itself=True, trains=True)


def cases():
    everyone = (OURS, STOCK, STOCK_CHANNELS_LAST, COMPILED)
    # On a CPU, compiling the full model takes many minutes.
    full = everyone if ON_GPU else everyone[:-1]
    steps = [("yolov3", 16, full), ("yolov3", 64, full)] if ON_GPU else [("tiny", 16, everyone), ("yolov3", 4, full)]
    for model, batch, contenders in steps:
        yield Case("training step", training_step, contenders, {"model": model, "batch": batch})
    yield Case("train from JPEG", training_from_jpeg, (OURS, FLOOR), {"model": steps[0][0], "batch": 16})
