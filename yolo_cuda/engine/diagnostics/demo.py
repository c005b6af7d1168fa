"""A first run that needs no download: a small model trained on generated shapes."""

from pathlib import Path

import torch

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
