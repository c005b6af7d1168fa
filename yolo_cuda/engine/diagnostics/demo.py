"""A first run that needs no download: the kernels against the reference, then a small model trained on shapes."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yolo_cuda import ops, reference
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.data.shapes import NAMES, write_shapes
from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.engine.training.run import TrainingResult, train
from yolo_cuda.models import Architecture
from yolo_cuda.models.layers import Conv, Layer, Route, Upsample, Yolo
from yolo_cuda.utils.errors import InputError
from yolo_cuda.weights.cfg.writer import format_cfg

SIDE = 128
PHOTOS = {"train": 640, "val": 96}
EPOCHS = 10
_BATCH = 8
_SECONDS_OF_TIMING = 0.3


class KernelCheck(NamedTuple):
    name: str
    agrees: bool
    milliseconds: float
    reference_milliseconds: float

    @property
    def speed_up(self) -> float:
        return self.reference_milliseconds / self.milliseconds


def check_kernels(device: torch.device) -> list[KernelCheck]:
    """Runs each operation both ways, on the heads of YOLOv3 at 416 with 80 classes."""
    spec, generator = HeadSpec.yolov3(), torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device)

    heads = [4 * uniform(_BATCH, 255, 416 // int(stride), 416 // int(stride)) - 2 for stride in spec.strides]
    for head in heads:  # few objects, as in a photo
        head[:, 4::85] = torch.where(uniform(*head[:, 4::85].shape) < 0.005, head[:, 4::85] + 1, -6)
    targets = uniform(8 * _BATCH, 6) * torch.tensor([_BATCH, 80, 1, 1, 0.5, 0.5], device=device)
    targets[:, :2].floor_()
    corners = 400 * uniform(1000, 2)
    boxes, scores = torch.cat([corners, corners + 20 + 80 * uniform(1000, 2)], 1), uniform(1000)

    def loss(library: Any) -> Sequence[Tensor]:
        inputs = [head.detach().requires_grad_() for head in heads]
        total = library.YoloLoss(spec)(inputs, targets).total
        return [total, *torch.autograd.grad(total, inputs)]

    def postprocess(library: Any) -> Sequence[Tensor]:
        found = library.postprocess(heads, spec)
        return [found.scores, found.counts]  # near-equal scores may change places, and their boxes with them

    operations: dict[str, Callable[[Any], Sequence[Tensor]]] = {
        f"decode, {_BATCH} images": lambda library: [library.decode(heads, spec)],
        f"loss and its gradient, {_BATCH} images": loss,
        f"postprocess, {_BATCH} images": postprocess,
        f"nms, {len(boxes):,} boxes": lambda library: [library.nms(boxes, scores, 0.5)],
    }
    return [_compare(name, operation, device) for name, operation in operations.items()]


def _compare(name: str, operation: Callable[[Any], Sequence[Tensor]], device: torch.device) -> KernelCheck:
    pairs = zip(operation(ops), operation(reference), strict=True)
    agrees = all(ours.shape == theirs.shape and torch.allclose(ours, theirs, 1e-4, 1e-5) for ours, theirs in pairs)
    return KernelCheck(name, agrees, *(_time(partial(operation, library), device) for library in (ops, reference)))


def _time(call: Callable[[], object], device: torch.device) -> float:
    """The median of at least three calls, in milliseconds."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS_OF_TIMING:
        began = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return 1000 * sorted(times)[len(times) // 2]


def small_architecture(width: int = 16, side: int = SIDE) -> Architecture:
    """A YOLOv3 in miniature, with heads at strides 16 and 8."""

    def conv(filters: int, size: int = 3, stride: int = 1) -> Conv:
        return Conv(filters * width, size, stride, size // 2)

    def head(*fractions: float) -> list[Layer]:
        output = Conv(len(fractions) * (5 + len(NAMES)), 1, 1, 0, batch_norm=False, activation="linear")
        return [output, Yolo(tuple((round(side * fraction), round(side * fraction)) for fraction in fractions))]

    backbone = [conv(1, stride=2), conv(2, stride=2), conv(4, stride=2), conv(4), conv(8, stride=2), conv(8)]
    top_down: list[Layer] = [Route((5,)), conv(2, size=1), Upsample(2), Route((11, 3))]
    return Architecture((*backbone, conv(8), *head(0.32), *top_down, conv(4), *head(0.19)), len(NAMES), (side, side))


def train_on_shapes(out: Path, device: torch.device) -> TrainingResult:
    RunFolder(out).require_unused()
    if (out / "shapes").exists():
        raise InputError(f"{out / 'shapes'}: it exists already; give another folder as out (--out)")
    data, cfg = write_shapes(out / "shapes", PHOTOS, SIDE), out / "shapes" / "small.cfg"
    cfg.write_text(format_cfg(small_architecture()))
    result = train(data, out=out, model=cfg, epochs=EPOCHS, device=device)
    assert result is not None
    return result
