"""The pieces of ultralytics: the loss, `Conv`, NMS, and the start of its multi-GPU workers."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from yolo_cuda.compat.patching.conv import conv_piece
from yolo_cuda.compat.patching.nms import Example, common_options, example_rows, nms_plan
from yolo_cuda.compat.patching.replacement import Differs, LossComparison, NotCovered, Piece, Plan, Swap, runs_on
from yolo_cuda.compat.ultralytics.fused_loss import FusedLoss
from yolo_cuda.compat.ultralytics.nms import MAX_WH, non_max_suppression
from yolo_cuda.compat.ultralytics.releases import example_criterion, matching_loss


class _LossMethod:
    """One method of `v8DetectionLoss`."""

    def __init__(self, module: ModuleType, name: str, ours: Callable[..., Any], calls: tuple[str, ...]) -> None:
        """`calls` names the methods that the original calls, and that a subclass must therefore not override."""
        self._class, self._ours, self._calls = module.v8DetectionLoss, ours, calls
        theirs = getattr(self._class, name)
        self._parts = {
            "assigner": import_module("ultralytics.utils.tal").TaskAlignedAssigner,
            "bbox_loss": module.BboxLoss,
            "bce": nn.BCEWithLogitsLoss,
        }
        self._comparison = LossComparison(partial(matching_loss, theirs=theirs, ours=ours, gradients=True))
        if matching_loss(example_criterion(self._class), theirs, ours) is None:
            raise Differs

    def __call__(self, criterion: Any, preds: Any, batch: Any, **others: Any) -> Any:
        name = type(criterion).__name__
        for part, expected in self._parts.items():
            if (actual := type(getattr(criterion, part, None))) is not expected:
                raise NotCovered(f"{name} has a {actual.__name__}")
        for method in self._calls:
            if getattr(getattr(criterion, method), "__func__", None) is not getattr(self._class, method):
                raise NotCovered(f"{name} has its own {method}")
        if others:
            raise NotCovered(f"ours has no argument {next(iter(others))}")
        if not runs_on(criterion.proj):
            return NotImplemented
        return self._ours(self._comparison.verdict(criterion), criterion, preds, batch)


def _loss_piece(_: ModuleType) -> Plan:
    module, calls = import_module("ultralytics.utils.loss"), ("preprocess", "bbox_decode")
    shared = "get_assigned_targets_and_loss"
    if hasattr(module.v8DetectionLoss, shared):
        # Detection alone needs no assignment in their form, so `loss` is replaced too.
        methods = {
            shared: _LossMethod(module, shared, FusedLoss.get_assigned_targets_and_loss, calls),
            "loss": _LossMethod(module, "loss", FusedLoss.loss, (*calls, shared)),
        }
        limit = "its losses with other assigners, such as OBB's"
    else:
        methods = {"__call__": _LossMethod(module, "__call__", FusedLoss.loss, calls)}
        limit = "its segment, pose and OBB losses"
    return Plan([Swap(module.v8DetectionLoss, name, method) for name, method in methods.items()], [limit])


def _is_left_to_them(prediction: Tensor, arguments: Mapping[str, Any]) -> bool:
    """End-to-end rows are only filtered, and an IoU threshold of 0 is degenerate. Releases differ in both.

    A lowered `max_wh` lets classes suppress each other.
    """
    is_final = prediction.shape[-1] == 6 or arguments.get("end2end", False)
    return is_final or arguments.get("iou_thres") == 0 or arguments.get("max_wh", MAX_WH) < MAX_WH


def _rows(channels: int) -> Tensor:
    return example_rows(channels).mT


def _nms_piece(_: ModuleType) -> Plan:
    module = import_module("ultralytics.utils.nms" if find_spec("ultralytics.utils.nms") else "ultralytics.utils.ops")
    rows, with_extra = _rows(3), _rows(3 + 1)
    options: dict[str, Example] = {
        **common_options(rows),
        "nc": (with_extra, {"nc": 3}),
        "rotated": (with_extra, {"nc": 3, "rotated": True}),
        "return_idxs": (rows, {"return_idxs": True}),
    }
    return nms_plan(module, non_max_suppression, _rows, options, _is_left_to_them)


def _patch_worker(trainer: Any) -> None:
    """A callback, which reaches the workers as a reference to this function."""
    import_module(__package__).patch("ultralytics", verbose=False)


def _workers_piece(_: ModuleType) -> Plan:
    """The workers run a generated script. Recent releases pickle the trainer's callbacks for it."""
    module = import_module("ultralytics.utils.dist")
    original = module.generate_ddp_file
    if "callbacks" not in original.__code__.co_names:
        return Plan([], ["its multi-GPU workers, which run unpatched in this release"])

    def generate_ddp_file(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        callbacks = trainer.callbacks["on_train_start"]
        callbacks.append(_patch_worker)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            callbacks.remove(_patch_worker)

    return Plan([Swap(module, "generate_ddp_file", generate_ddp_file)])


PIECES: dict[str, Piece] = {
    "loss": _loss_piece,
    "Conv": conv_piece,
    "NMS": _nms_piece,
    "start of multi-GPU workers": _workers_piece,
}
