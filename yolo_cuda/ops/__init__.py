"""The kernels as PyTorch functions."""

from yolo_cuda.common.results import Detections, Loss
from yolo_cuda.common.task_aligned import TaskAlignedResult
from yolo_cuda.ops.decoding import decode
from yolo_cuda.ops.loss import YoloLoss
from yolo_cuda.ops.native import BuildInfo, build_info
from yolo_cuda.ops.postprocessing import postprocess
from yolo_cuda.ops.suppression import batched_nms, nms, nms_rotated
from yolo_cuda.ops.task_aligned import TaskAlignedLoss

__all__ = [
    "BuildInfo",
    "Detections",
    "Loss",
    "TaskAlignedLoss",
    "TaskAlignedResult",
    "YoloLoss",
    "batched_nms",
    "build_info",
    "decode",
    "nms",
    "nms_rotated",
    "postprocess",
]
