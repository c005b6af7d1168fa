"""Layer lists, and the one network that runs them."""

from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.network import Network, YOLOv3

__all__ = ["Architecture", "Network", "YOLOv3"]
