"""Writing a model for other programs."""

from yolo_cuda.engine.export.formats import export

__all__ = ["export"]
