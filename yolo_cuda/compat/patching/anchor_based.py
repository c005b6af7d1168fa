"""The pieces of yolov5, which ultralytics/yolov3 shares, and of pytorchyolo."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.compat import pytorchyolo, yolov5
from yolo_cuda.compat.comparison import comparing, copy_on_cpu, example_targets, loss_and_gradients, same
from yolo_cuda.compat.double_backward import allow_double_backward, ratio_twin
from yolo_cuda.compat.patching.nms import common_options, example_rows, nms_plan
from yolo_cuda.compat.patching.replacement import Differs, LossComparison, NotCovered, Plan, Swap, runs_on

_SPEC = HeadSpec.yolov3(3)
_HYP = {"box": 0.05, "obj": 1.0, "cls": 0.5, "cls_pw": 1.0, "obj_pw": 1.0, "fl_gamma": 0.0, "anchor_t": 4.0}

Loss = Callable[[Sequence[Tensor], Tensor], Any]


def is_in_yolov5_checkout(module: ModuleType) -> bool:
    """Many programs have a `utils` package of their own."""
    file = getattr(module, "__file__", None)
    return file is not None and (Path(file).parent / "autoanchor.py").is_file()


def _losses_agree(ours: Loss, theirs: Loss, anchors: Tensor, num_classes: int, gradients: bool) -> bool:
    heads = [torch.randn(2, anchors.shape[1], 12, 16, 5 + num_classes, requires_grad=True) for _ in anchors]
    targets = example_targets(num_classes)
    return same(*(loss_and_gradients(partial(loss, heads, targets), heads, gradients) for loss in (ours, theirs)))


def _yolov5_call(criterion: Any, p: Sequence[Tensor], targets: Tensor) -> Any:
    """Runs the adapter on the state of their loss object, which has the attributes of a head and of the adapter."""
    adapter = yolov5.ComputeLoss(SimpleNamespace(model=[criterion], hyp=criterion.hyp))
    vars(adapter).update(vars(criterion), sort_obj_iou=criterion.sort_obj_iou)
    total, parts = adapter(p, targets)
    criterion.balance = adapter.balance
    allow_double_backward(total, ratio_twin)
    return total, parts


def yolov5_loss(module: ModuleType) -> Plan:
    loss_class = module.ComputeLoss
    original, build_targets = loss_class.__call__, loss_class.build_targets

    def agrees(criterion: Any, gradients: bool) -> bool:
        ours, theirs = (partial(call, copy_on_cpu(criterion)) for call in (_yolov5_call, original))
        return _losses_agree(ours, theirs, criterion.anchors, criterion.nc, gradients)

    comparison = LossComparison(partial(agrees, gradients=True))

    def call(self: Any, p: Sequence[Tensor], targets: Tensor) -> Any:
        if not runs_on(p[0]):
            return NotImplemented
        if type(self).build_targets is not build_targets:
            raise NotCovered(f"{type(self).__name__} has its own build_targets")
        comparison.verdict(self)
        return _yolov5_call(self, p, targets)

    strides = torch.tensor(_SPEC.strides)
    anchors = torch.tensor(_SPEC.anchors) / strides[:, None, None]
    head = SimpleNamespace(na=3, nc=_SPEC.num_classes, nl=3, anchors=anchors, stride=strides)
    if not agrees(loss_class(SimpleNamespace(model=[head], hyp=_HYP, parameters=lambda: iter([anchors]))), False):
        raise Differs
    return Plan([Swap(loss_class, "__call__", call)])


def _rows(num_classes: int) -> Tensor:
    return example_rows(1 + num_classes)


def yolov5_nms(module: ModuleType) -> Plan:
    options = common_options(_rows(3)) | {"nm": (_rows(3 + 2), {"nm": 2})}
    return nms_plan(module, yolov5.non_max_suppression, _rows, options)


def pytorchyolo_loss(module: ModuleType) -> Plan:
    original, anchors = module.compute_loss, torch.tensor(_SPEC.anchors)
    layers = [
        SimpleNamespace(anchors=sizes, stride=stride, num_classes=_SPEC.num_classes)
        for sizes, stride in zip(anchors, _SPEC.strides, strict=True)
    ]

    @cache
    def agrees(gradients: bool) -> bool:
        model = SimpleNamespace(yolo_layers=layers)
        ours, theirs = (partial(loss, model=model) for loss in (pytorchyolo.compute_loss, original))
        with comparing():
            return _losses_agree(ours, theirs, anchors, _SPEC.num_classes, gradients)

    def compute_loss(predictions: Sequence[Tensor], targets: Tensor, model: Any) -> Any:
        if not runs_on(predictions[0]):
            return NotImplemented
        if not agrees(gradients=True):
            raise NotCovered("its gradients differ from ours")
        total, parts = pytorchyolo.compute_loss(predictions, targets, model)
        allow_double_backward(total, ratio_twin)
        return total, parts

    if not agrees(gradients=False):
        raise Differs
    return Plan([Swap(module, "compute_loss", compute_loss)])


def pytorchyolo_nms(module: ModuleType) -> Plan:
    return nms_plan(module, pytorchyolo.non_max_suppression, _rows, {})
