"""Which boxes are kept: the settings that a `Detector` has, and that one call may replace."""

import operator
from collections.abc import Iterable
from typing import Any, TypedDict

from yolo_cuda.common.checks import check_thresholds
from yolo_cuda.utils.errors import InputError

MAX_DET_RANGE = range(1, 1_000_001)

Classes = Iterable[int | str] | int | str | None


class Selection(TypedDict, total=False):
    """Keywords of `postprocess`, except that `classes` may hold names."""

    conf_thres: float
    iou_thres: float
    max_det: int
    classes: Classes
    agnostic: bool
    multi_label: bool


def checked_selection(selection: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """A whole `Selection` as `postprocess` takes it."""
    if unknown := selection.keys() - Selection.__annotations__.keys():
        raise TypeError(f"unknown option {min(unknown)!r}; the options are {', '.join(Selection.__annotations__)}")
    check_thresholds(selection["conf_thres"], selection["iou_thres"], selection["max_det"], MAX_DET_RANGE)
    return selection | {"classes": _labels_of(selection["classes"], names)}


def _labels_of(classes: Classes, names: list[str]) -> list[int] | None:
    if classes is None:
        return None
    is_single = isinstance(classes, str | int) or getattr(classes, "ndim", None) == 0  # such as `result.labels[0]`
    wanted_classes: Any = [classes] if is_single else classes
    labels = []
    for wanted in wanted_classes:
        text = wanted if isinstance(wanted, str) else str(operator.index(wanted))
        if isinstance(wanted, str) and wanted in names:
            labels += [label for label, name in enumerate(names) if name == wanted]
        elif text.isdecimal() and int(text) < len(names):
            labels.append(int(text))
        else:
            known = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            raise InputError(f"the model has no class {wanted!r}; it has 0 to {len(names) - 1}: {known}")
    return labels
