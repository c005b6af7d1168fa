"""Writes datasets that `yolo_cuda.data.formats` and other tools read."""
