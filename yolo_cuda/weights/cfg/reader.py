"""Turns a Darknet cfg file into an `Architecture`. Defaults are Darknet's."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, get_args

from yolo_cuda.models.architecture import (
    DARKNET_BETA_NMS,
    MAX_CLASSES,
    MAX_INPUT_SIDE,
    MAX_LAYERS,
    Architecture,
    NmsKind,
    Resize,
)
from yolo_cuda.models.layers import (
    ACTIVATIONS,
    AvgPool,
    Conv,
    Dropout,
    Layer,
    MaxPool,
    Route,
    ScaleChannels,
    Shortcut,
    Upsample,
    Yolo,
)
from yolo_cuda.models.shapes import LayerError
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, read_text
from yolo_cuda.weights.cfg.keys import is_harmless
from yolo_cuda.weights.cfg.syntax import Section, split_sections

MAX_CFG_BYTES = 2**20
MAX_FILTERS = 2**20
MAX_WINDOW = 255
MAX_BETA_NMS = 100
_SECTION_ALIASES = {"network": "net", "conv": "convolutional", "max": "maxpool", "avg": "avgpool"}


def read_cfg(path: PathLike, default_resize: Resize = "stretch") -> Architecture:
    return parse_cfg(read_text(path, MAX_CFG_BYTES), str(path), default_resize)


def parse_cfg(text: str, origin: str, default_resize: Resize = "stretch") -> Architecture:
    """`origin` names the text in error messages, and `default_resize` holds where it has no `letter_box`."""
    sections = split_sections(text, origin)
    for section in sections:
        section.name = _SECTION_ALIASES.get(section.name, section.name)
    if not sections or sections[0].name != "net":
        raise InputError(f"{origin}: a Darknet cfg file starts with a [net] section")
    net, *body = sections
    if len(body) > MAX_LAYERS:
        raise InputError(f"{origin}: {len(body):,} layers is above the limit of {MAX_LAYERS:,}")

    inputs = _input_settings(net, default_resize)
    layers = [_read_layer(section, index) for index, section in enumerate(body)]
    heads = {index: section for index, section in enumerate(body) if section.name == "yolo"}
    if not heads:
        raise InputError(f"{origin}: there is no [yolo] section, so this is not a YOLO detector")
    num_classes = _same_in_all(list(heads.values()), "classes", 20, 1, MAX_CLASSES)
    if new_coords := _same_in_all(list(heads.values()), "new_coords", 0, 0, 1):
        for index, head in heads.items():
            layers[index - 1] = _without_logistic(layers[index - 1], head)
    *_, nms = map(_nms_settings, heads.values())  # Darknet goes by the last head
    for section in body:  # the rest of [net] is training settings, and each fork of Darknet adds its own
        _refuse_unread_keys(section)
    try:
        return Architecture(tuple(layers), num_classes, wh="square" if new_coords else "exp", **inputs, **nms)
    except LayerError as error:
        raise body[error.index].error(error.cause) from None
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def _input_settings(net: Section, default_resize: Resize) -> dict[str, Any]:
    letterboxed = net.integer("letter_box", int(default_resize == "letterbox"), 0, 1)
    return {
        "input_size": tuple(net.integer(key, None, 1, MAX_INPUT_SIDE) for key in ("height", "width")),
        "channels": int(net.choice("channels", ("3", "1"), "3")),
        "resize": "letterbox" if letterboxed else "stretch",
        "flip": bool(net.integer("flip", 1, 0, 1)),
    }


def _nms_settings(head: Section) -> dict[str, Any]:
    kind = head.choice("nms_kind", get_args(NmsKind), "default")
    beta = head.number("beta_nms", DARKNET_BETA_NMS, 0, MAX_BETA_NMS)
    if kind == "diounms" and beta == 0:
        raise head.error("must be above 0, or no box is ever suppressed", "beta_nms")
    return {"nms_kind": kind, "beta_nms": beta if kind == "diounms" else DARKNET_BETA_NMS}


def _same_in_all(heads: list[Section], key: str, default: int, low: int, high: int) -> int:
    first = heads[0].integer(key, default, low, high)
    for head in heads[1:]:
        if head.integer(key, default, low, high) != first:
            raise head.error(f"differs from {key}={first} in the [yolo] section on line {heads[0].line}", key)
    return first


def _without_logistic(layer: Layer, head: Section) -> Conv:
    """With `new_coords` Darknet applies the sigmoid in the convolution. Here heads stay raw and decode applies it."""
    if not isinstance(layer, Conv) or layer.activation != "logistic":
        raise head.error("needs a [convolutional] layer with activation=logistic before it", "new_coords")
    return replace(layer, activation="linear")


def _refuse_unread_keys(section: Section) -> None:
    for key, entries in section.entries.items():
        if key not in section.used and not all(is_harmless(section.name, key, value) for _, value in entries):
            raise section.error("is not supported", key)


def _read_layer(section: Section, index: int) -> Layer:
    if section.name not in _READERS:
        raise section.error(f"is not supported; the layers that are: {', '.join(_READERS)}")
    return _READERS[section.name](section, index)


def _activation(section: Section, default: str) -> str:
    return section.choice("activation", ACTIVATIONS, default)


def _stride(section: Section) -> int:
    stride = section.integer("stride", 1, 1, MAX_WINDOW)
    across, down = (section.integer(key, stride, 1, MAX_WINDOW) for key in ("stride_x", "stride_y"))
    if across != down:
        raise section.error("has different stride_x and stride_y, which is not supported")
    return across


def _sources(section: Section, key: str, index: int) -> tuple[int, ...]:
    sources = tuple(index + offset if offset < 0 else offset for offset in section.integers(key))
    if not all(0 <= source < index for source in sources):
        raise section.error(f"must name layers before this one, which is layer {index}", key)
    return sources


def _one_source(section: Section, index: int) -> int:
    source, *others = _sources(section, "from", index)
    if others:
        raise section.error("names several layers, which is not supported", "from")
    return source


def _conv(section: Section, index: int) -> Conv:
    size = section.integer("size", 1, 1, MAX_WINDOW)
    padding = section.integer("padding", 0, 0, MAX_WINDOW)
    return Conv(
        filters=section.integer("filters", 1, 1, MAX_FILTERS),
        size=size,
        stride=_stride(section),
        padding=size // 2 if section.integer("pad", 0, 0, MAX_WINDOW) else padding,
        groups=section.integer("groups", 1, 1, MAX_FILTERS),
        batch_norm=bool(section.integer("batch_normalize", 0, 0, 1)),
        activation=_activation(section, "logistic"),
    )


def _route(section: Section, index: int) -> Route:
    groups = section.integer("groups", 1, 1, MAX_FILTERS)
    return Route(_sources(section, "layers", index), groups, section.integer("group_id", 0, 0, groups - 1))


def _maxpool(section: Section, index: int) -> MaxPool:
    stride = _stride(section)
    size = section.integer("size", stride, 1, MAX_WINDOW)
    return MaxPool(size, stride, section.integer("padding", size - 1, 0, 2 * (size - 1)))


def _yolo(section: Section, index: int) -> Yolo:
    sides = section.numbers("anchors")
    if len(sides) % 2 or min(sides) <= 0:
        raise section.error("must hold positive width, height pairs", "anchors")
    anchors = list(zip(sides[::2], sides[1::2], strict=True))
    count = section.integer("num", len(anchors), 1, MAX_FILTERS)
    mask = section.integers("mask") if "mask" in section.entries else range(count)
    available = min(count, len(anchors))
    if min(mask) < 0 or max(mask) >= available:
        raise section.error(f"asks for anchors outside the {available} that num= and anchors= give", "mask")
    return Yolo(tuple(anchors[choice] for choice in mask), section.number("scale_x_y", 1, 0.01, 100))


_READERS: dict[str, Callable[[Section, int], Layer]] = {
    "convolutional": _conv,
    "shortcut": lambda section, index: Shortcut(_one_source(section, index), _activation(section, "linear")),
    "route": _route,
    "maxpool": _maxpool,
    "upsample": lambda section, _: Upsample(section.integer("stride", 2, 1, MAX_WINDOW)),
    "dropout": lambda section, _: Dropout(section.number("probability", 0.2, 0, 1)),
    "avgpool": lambda *_: AvgPool(),
    "scale_channels": lambda section, index: ScaleChannels(_one_source(section, index), _activation(section, "linear")),
    "yolo": _yolo,
}
