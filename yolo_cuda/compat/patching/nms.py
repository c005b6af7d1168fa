"""What the packages' `non_max_suppression` pieces share."""

import inspect
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.compat.comparison import same
from yolo_cuda.compat.patching.replacement import Differs, NotCovered, Plan, Swap, runs_on

Example = tuple[Tensor, Mapping[str, Any]]  # a prediction, and the other arguments by name


def example_rows(channels: int) -> Tensor:
    """`[2, 60, 4 + channels]`: boxes in five clusters, then values between 0 and 1.

    The boxes are on whole pixels, which the originals' class offsets do not round.
    """
    centres = torch.randint(60, 260, (2, 5, 2)).repeat(1, 12, 1) + torch.randint(-9, 10, (2, 60, 2))
    return torch.cat((centres, 2 * torch.randint(15, 35, (2, 60, 2)), torch.rand(2, 60, channels)), dim=2)


def nms_plan(
    module: ModuleType,
    adapter: Callable[..., Any],
    rows: Tensor,
    options: Mapping[str, Example],
    is_left: Callable[[Tensor, Mapping[str, Any]], bool] = lambda *_: False,
) -> Plan:
    """Replaces `module.non_max_suppression`, whose arguments vary in number, order and defaults between releases.

    Args:
        module: Holds the original.
        adapter: Ours. It takes the original's arguments by name.
        rows: A prediction on which the two must agree.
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
        return adapter(prediction, **defaults | given)

    def agrees(prediction: Tensor, arguments: Mapping[str, Any]) -> bool:
        return same(adapter(prediction, **defaults | dict(arguments)), original(prediction.clone(), **arguments))

    if not (agrees(rows, {}) and agrees(rows, {"conf_thres": 0.1, "iou_thres": 0.7, "classes": [0, 2]})):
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
