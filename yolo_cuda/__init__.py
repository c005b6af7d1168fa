"""YOLOv3 for PyTorch on hand-written CUDA kernels."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.utils.errors import InputError

if TYPE_CHECKING:
    from yolo_cuda.compat.patching import patch, unpatch
    from yolo_cuda.compat.yolov5 import non_max_suppression
    from yolo_cuda.data.anchors import kmeans_anchors
    from yolo_cuda.data.dataset import Dataset
    from yolo_cuda.data.targets import check_targets, encode_labels, targets_from_boxes, targets_from_labels
    from yolo_cuda.engine.detection.detector import Detector
    from yolo_cuda.engine.evaluation.scoring import evaluate
    from yolo_cuda.engine.export import export
    from yolo_cuda.engine.training.run import train
    from yolo_cuda.models import YOLOv3
    from yolo_cuda.ops import (
        Detections,
        Loss,
        TaskAlignedLoss,
        TaskAlignedResult,
        YoloLoss,
        batched_nms,
        decode,
        nms,
        nms_rotated,
        postprocess,
    )
    from yolo_cuda.weights import load, save

__version__ = "0.2.0"

__all__ = [
    "Dataset",
    "Detections",
    "Detector",
    "HeadSpec",
    "InputError",
    "Loss",
    "TaskAlignedLoss",
    "TaskAlignedResult",
    "YOLOv3",
    "YoloLoss",
    "batched_nms",
    "check_targets",
    "compat",
    "decode",
    "encode_labels",
    "evaluate",
    "export",
    "kmeans_anchors",
    "load",
    "nms",
    "nms_rotated",
    "non_max_suppression",
    "patch",
    "postprocess",
    "reference",
    "save",
    "targets_from_boxes",
    "targets_from_labels",
    "train",
    "unpatch",
]

# Loaded on first use, so that `yolo-cuda --help` does not wait for torch, nor a loss for Pillow.
_SUBPACKAGES = ("compat", "reference")
_EXPORTS = {
    "compat.patching": ("patch", "unpatch"),
    "compat.yolov5": ("non_max_suppression",),
    "data.anchors": ("kmeans_anchors",),
    "data.dataset": ("Dataset",),
    "data.targets": ("check_targets", "encode_labels", "targets_from_boxes", "targets_from_labels"),
    "engine.detection.detector": ("Detector",),
    "engine.evaluation.scoring": ("evaluate",),
    "engine.export": ("export",),
    "engine.training.run": ("train",),
    "models": ("YOLOv3",),
    "ops": (
        "Detections",
        "Loss",
        "TaskAlignedLoss",
        "TaskAlignedResult",
        "YoloLoss",
        "batched_nms",
        "decode",
        "nms",
        "nms_rotated",
        "postprocess",
    ),
    "weights": ("load", "save"),
}


def __getattr__(name: str) -> Any:
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    for module, names in _EXPORTS.items():
        if name in names:
            globals()[name] = value = getattr(import_module(f"{__name__}.{module}"), name)
            return value
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
