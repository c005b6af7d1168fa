"""What the packages' `non_max_suppression` pieces share."""

import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.compat.comparison import same
from yolo_cuda.compat.patching.replacement import Differs, NotCovered, Plan, Swap, runs_on

Example = tuple[Tensor, Mapping[str, Any]]  # a prediction, and the other arguments by name


def example_rows(channels: int) -> Tensor:
    """`[2, 60, 4 + channels]`: boxes in five clusters, some a pixel wide, then values between 0 and 1.

    The boxes are on whole pixels, which the originals' class offsets do not round.
    """
    centres = torch.randint(60, 260, (2, 5, 2)).repeat(1, 12, 1) + torch.randint(-9, 10, (2, 60, 2))
    sides = 2 * torch.randint(15, 35, (2, 60, 2))
    sides[:, :5, 0] = 1  # older yolov5 drops such boxes
    return torch.cat((centres, sides, torch.rand(2, 60, channels)), dim=2)


def torchvision_threshold(boxes: Tensor, iou_threshold: float) -> float:
    """torchvision's CPU kernel compares a float32 IoU with a double, which is as if that were rounded down."""
    if not boxes.is_cpu or boxes.dtype is torch.float64:
        return iou_threshold
    rounded = np.float32(iou_threshold)
    return float(rounded if float(rounded) <= iou_threshold else np.nextafter(rounded, np.float32("-inf")))


def nms_plan(
    module: ModuleType,
    adapter: Callable[..., Any],
    rows: Callable[[int], Tensor],
    options: Mapping[str, Example],
    is_left: Callable[[Tensor, Mapping[str, Any]], bool] = lambda *_: False,
) -> Plan:
    """Replaces `module.non_max_suppression`, whose arguments vary in number, order and defaults between releases.

    Args:
        module: Holds the original.
        adapter: Ours. It takes the original's arguments by name.
        rows: Makes a prediction with this many classes, on which the two must agree.
        options: For arguments that are off by default, a call that uses each. One that differs keeps the original.
        is_left: Whether a call with this prediction and these other arguments is left to the original.
    """
    original = module.non_max_suppression
    parameters, ours_takes = inspect.signature(original).parameters, inspect.signature(adapter).parameters
    first, *others = parameters
    defaults = {name: parameters[name].default for name in others if name in ours_takes}

    def by_name(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False)) | kwargs
        if len(given) != len(args) + len(kwargs) or first not in given or not given.keys() <= parameters.keys():
            return NotImplemented  # a mistake, for the original to name
        prediction = given.pop(first)
        tensor = prediction[0] if isinstance(prediction, list | tuple) and prediction else prediction
        if not runs_on(tensor) or is_left(tensor, given) or any(given.get(name) for name in differing):
            return NotImplemented
        for name in given.keys() - ours_takes.keys():
            if given.pop(name) is not parameters[name].default:
                raise NotCovered(f"ours has no argument {name}")
        return ours(tensor, given)

    def ours(prediction: Tensor, given: Mapping[str, Any]) -> Any:
        arguments = defaults | dict(given)
        if "torchvision" in sys.modules and not arguments.get("rotated"):  # then the original calls its kernel
            arguments["iou_thres"] = torchvision_threshold(prediction, arguments["iou_thres"])
        return adapter(prediction, **arguments)

    def agrees(prediction: Tensor, arguments: Mapping[str, Any]) -> bool:
        return same(ours(prediction, arguments), original(prediction.clone(), **arguments))

    thresholds = {"conf_thres": 0.1, "iou_thres": 0.7, "classes": [0, 2]}
    # Forks such as YOLOv7 score a single class in a way of their own.
    if not (agrees(rows(3), {}) and agrees(rows(3), thresholds) and agrees(rows(1), {})):
        raise Differs
    differing = [name for name, example in options.items() if name in parameters and not agrees(*example)]
    limits = [f"its NMS with {name}, whose results differ from ours" for name in differing]
    return Plan([Swap(module, "non_max_suppression", by_name)], limits)


def common_options(rows: Tensor) -> dict[str, Example]:
    """Those of yolov5 and ultralytics."""
    known_boxes = [torch.tensor([[1.0, 100, 100, 40, 40]]), torch.tensor([[0.0, 200, 150, 60, 30]])]
    return {
        "agnostic": (rows, {"agnostic": True, "max_det": 7}),
        "multi_label": (rows, {"multi_label": True}),
        "labels": (rows, {"labels": known_boxes}),
    }
