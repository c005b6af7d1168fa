"""Other libraries' signatures on yolo_cuda's kernels. None of those libraries is imported.

`patching` puts the adapters into the libraries themselves.
"""

from yolo_cuda.compat import pytorchyolo, ultralytics, yolov5

__all__ = ["pytorchyolo", "ultralytics", "yolov5"]
