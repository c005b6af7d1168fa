"""Records as arguments of torch operators, whose schemas hold only tensors, numbers, strings and flat lists.

A record is a HeadSpec, or a dataclass or NamedTuple of options. It crosses as one named, typed argument for each field.
"""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any, Literal, NamedTuple, get_origin, get_type_hints

from yolo_cuda.common.spec import HeadSpec

_SCHEMA_TYPES = {
    bool: "bool",
    int: "int",
    float: "float",
    str: "str",
    int | None: "int?",
    float | None: "float?",
    tuple[int, ...]: "int[]",
    tuple[float, ...]: "float[]",
    tuple[int, ...] | None: "int[]?",
}


class _Record(NamedTuple):
    fields: dict[str, str]  # the schema type of each name
    flatten: Callable[[Any], list[Any]]
    build: Callable[..., Any]


def _flatten_spec(spec: HeadSpec) -> list[Any]:
    sides = [side for head in spec.anchors for anchor in head for side in anchor]
    strides = [float(stride) for stride in spec.strides]
    return [sides, [len(head) for head in spec.anchors], strides, spec.num_classes, spec.scale_xy, spec.wh]


@lru_cache(maxsize=256)
def _build_spec(sides: tuple[float, ...], anchor_counts: tuple[int, ...], *others: Any) -> HeadSpec:
    anchors = zip(sides[::2], sides[1::2], strict=True)
    return HeadSpec([list(islice(anchors, count)) for count in anchor_counts], *others)


_SPEC_FIELDS = {
    "anchor_sides": "float[]",
    "anchor_counts": "int[]",
    "strides": "float[]",
    "num_classes": "int",
    "scale_xy": "float[]",
    "wh": "str",
}


def _record_of(kind: Any) -> _Record | None:
    if kind is HeadSpec:
        return _Record(_SPEC_FIELDS, _flatten_spec, _build_spec)
    if not (isinstance(kind, type) and (dataclasses.is_dataclass(kind) or issubclass(kind, tuple))):
        return None
    hints = get_type_hints(kind)
    fields = {name: _SCHEMA_TYPES[str if get_origin(hint) is Literal else hint] for name, hint in hints.items()}
    return _Record(fields, lambda record: [getattr(record, name) for name in fields], kind)


class Schema:
    """An operator's schema, in which a parameter may have the type of a record, as it has in the kernel's annotations.

    `text` is the schema for torch, in which `HeadSpec spec` has become `float[] spec_anchor_sides, ...`.
    """

    def __init__(self, text: str, kernel: Callable[..., Any]) -> None:
        self._records: dict[int, _Record] = {}  # by position among the kernel's parameters
        for position, (name, parameter) in enumerate(inspect.signature(kernel, eval_str=True).parameters.items()):
            if record := _record_of(parameter.annotation):
                fields = ", ".join(f"{kind} {name}_{field}" for field, kind in record.fields.items())
                text = text.replace(f"{parameter.annotation.__name__} {name}", fields)
                self._records[position] = record
        self.text = text

    def flatten(self, arguments: Sequence[Any]) -> list[Any]:
        """The operator's arguments, from the kernel's."""
        flat: list[Any] = []
        for position, value in enumerate(arguments):
            flat += self._records[position].flatten(value) if position in self._records else [value]
        return flat

    def unflatten(self, flat: Sequence[Any]) -> list[Any]:
        """The kernel's arguments, from the operator's."""
        arguments = list(flat)
        for position, record in self._records.items():
            span = slice(position, position + len(record.fields))
            arguments[span] = [record.build(*[tuple(v) if isinstance(v, list) else v for v in arguments[span]])]
        return arguments
