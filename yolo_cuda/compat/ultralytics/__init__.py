"""Drop-ins for ultralytics YOLOv8 and later."""

from yolo_cuda.compat.ultralytics.loss import v8DetectionLoss
from yolo_cuda.compat.ultralytics.nms import non_max_suppression

__all__ = ["non_max_suppression", "v8DetectionLoss"]
