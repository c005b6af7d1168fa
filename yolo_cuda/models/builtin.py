"""Layer lists of YOLOv3, YOLOv3-SPP and YOLOv3-tiny, numbered as in Darknet's cfg files."""

from collections.abc import Callable
from functools import partial

from yolo_cuda.common.spec import YOLOV3_ANCHORS
from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.layers import Conv, Layer, MaxPool, Route, Shortcut, Upsample, Yolo

COCO_CLASSES = 80
TINY_ANCHORS = (((81, 82), (135, 169), (344, 319)), ((10, 14), (23, 27), (37, 58)))


def _conv(filters: int, size: int, stride: int = 1) -> Conv:
    return Conv(filters, size, stride, size // 2)


def _pool(size: int, stride: int) -> MaxPool:
    return MaxPool(size, stride, size - 1)


def _head(filters: int, anchors: tuple[tuple[float, float], ...]) -> list[Layer]:
    output = Conv(len(anchors) * (5 + COCO_CLASSES), 1, 1, 0, batch_norm=False, activation="linear")
    return [_conv(filters, 3), output, Yolo(anchors)]


def _top_down(start: int, filters: int, lateral: int) -> list[Layer]:
    """From index `start`: go back to before the last head, upsample, and join the backbone's layer `lateral`."""
    return [Route((start - 4,)), _conv(filters, 1), Upsample(2), Route((start + 2, lateral))]


def _pyramid_pooling(start: int) -> list[Layer]:
    source = Route((start - 1,))
    return [_pool(5, 1), source, _pool(9, 1), source, _pool(13, 1), Route((start + 4, start + 2, start, start - 1))]


def _yolov3(spp: bool) -> list[Layer]:
    layers: list[Layer] = [_conv(32, 3)]
    stage_end = {}
    for filters, blocks in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):
        layers.append(_conv(filters, 3, stride=2))
        for _ in range(blocks):
            layers += [_conv(filters // 2, 1), _conv(filters, 3), Shortcut(len(layers) - 1)]
        stage_end[filters] = len(layers) - 1

    for filters, anchors in zip((512, 256, 128), YOLOV3_ANCHORS, strict=True):
        coarsest = filters == 512
        if not coarsest:
            layers += _top_down(len(layers), filters, stage_end[2 * filters])
        layers += [_conv(filters, 1), _conv(2 * filters, 3), _conv(filters, 1)]
        if spp and coarsest:
            layers += [*_pyramid_pooling(len(layers)), _conv(filters, 1)]
        layers += [_conv(2 * filters, 3), _conv(filters, 1), *_head(2 * filters, anchors)]
    return layers


def _tiny() -> list[Layer]:
    layers: list[Layer] = []
    for filters in (16, 32, 64, 128, 256):
        layers += [_conv(filters, 3), _pool(2, 2)]
    lateral = len(layers) - 2
    layers += [_conv(512, 3), _pool(2, 1), _conv(1024, 3), _conv(256, 1), *_head(512, TINY_ANCHORS[0])]
    return [*layers, *_top_down(len(layers), 128, lateral), *_head(256, TINY_ANCHORS[1])]


_VARIANTS: dict[str, Callable[[], list[Layer]]] = {
    "yolov3": partial(_yolov3, spp=False),
    "spp": partial(_yolov3, spp=True),
    "tiny": _tiny,
}
_ALIASES = {"full": "yolov3", "yolov3-spp": "spp", "yolov3-tiny": "tiny"}


def is_builtin(name: object) -> bool:
    return name in _VARIANTS or name in _ALIASES


def builtin_architecture(name: str) -> Architecture:
    """A built-in model with 80 classes."""
    if not is_builtin(name):
        raise ValueError(f"variant must be one of {', '.join(_VARIANTS)}, got {name!r}")
    return Architecture(tuple(_VARIANTS[_ALIASES.get(name, name)]()), COCO_CLASSES)
