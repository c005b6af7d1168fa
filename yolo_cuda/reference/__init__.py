"""Pure-PyTorch twins of the kernels: their readable definition, and the tests' oracle. No native code runs here."""

from yolo_cuda.reference.decoding import decode
from yolo_cuda.reference.loss import YoloLoss
from yolo_cuda.reference.ratio_loss import ratio_loss
from yolo_cuda.reference.suppression import batched_nms, nms, nms_rotated, postprocess
from yolo_cuda.reference.task_aligned import TaskAlignedLoss

__all__ = ["TaskAlignedLoss", "YoloLoss", "batched_nms", "decode", "nms", "nms_rotated", "postprocess", "ratio_loss"]
