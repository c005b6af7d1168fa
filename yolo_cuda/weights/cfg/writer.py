"""Writes an `Architecture` as a cfg file that Darknet and OpenCV 4 read."""

from collections.abc import Iterable
from typing import assert_never

from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.layers import AvgPool, Conv, Dropout, MaxPool, Route, ScaleChannels, Shortcut, Upsample, Yolo


def format_cfg(architecture: Architecture) -> str:
    height, width = architecture.input_size
    net = _section(
        "net",
        batch=1,
        subdivisions=1,
        width=width,
        height=height,
        channels=architecture.channels,
        letter_box=int(architecture.resize == "letterbox"),
        flip=None if architecture.flip else 0,
    )
    return "\n".join([net, *(_layer(architecture, index) for index in range(len(architecture.layers)))])


def _section(name: str, **values: object) -> str:
    return f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in values.items() if value is not None)


def _numbers(values: Iterable[float]) -> str:
    return ",".join(repr(value).removesuffix(".0") for value in values)


def _layer(architecture: Architecture, index: int) -> str:
    match layer := architecture.layers[index]:
        case Conv():
            return _conv(layer, logistic=architecture.wh == "square" and index + 1 in architecture.heads)
        case Shortcut() | ScaleChannels():
            name = "shortcut" if isinstance(layer, Shortcut) else "scale_channels"
            return _section(name, **{"from": layer.source - index, "activation": layer.activation})
        case Route():
            split = {"groups": layer.groups, "group_id": layer.group_id} if layer.groups > 1 else {}
            return _section("route", layers=_numbers(source - index for source in layer.sources), **split)
        case MaxPool():
            padding = None if layer.padding == layer.size - 1 else layer.padding
            return _section("maxpool", size=layer.size, stride=layer.stride, padding=padding)
        case Upsample():
            return _section("upsample", stride=layer.stride)
        case Dropout():
            return _section("dropout", probability=layer.probability)
        case AvgPool():
            return _section("avgpool")
        case Yolo():
            return _yolo(layer, architecture)
    assert_never(layer)


def _conv(layer: Conv, logistic: bool) -> str:
    return _section(
        "convolutional",
        batch_normalize=1 if layer.batch_norm else None,
        filters=layer.filters,
        groups=layer.groups if layer.groups > 1 else None,
        size=layer.size,
        stride=layer.stride,
        **({"pad": 1} if layer.padding == layer.size // 2 else {"padding": layer.padding}),
        activation="logistic" if logistic else layer.activation,
    )


def _yolo(layer: Yolo, architecture: Architecture) -> str:
    anchors = sorted({size for head in architecture.spec.anchors for size in head}, key=lambda s: (s[0] * s[1], s))
    return _section(
        "yolo",
        mask=_numbers(anchors.index(size) for size in layer.anchors),
        anchors=", ".join(map(_numbers, anchors)),
        classes=architecture.num_classes,
        num=len(anchors),
        scale_x_y=None if layer.scale_xy == 1 else layer.scale_xy,
        new_coords=1 if architecture.wh == "square" else None,
        nms_kind=None if architecture.nms_kind == "default" else architecture.nms_kind,
        beta_nms=architecture.diou_beta,
    )
