"""The files that hold a model: checkpoints, Darknet's cfg and weights, downloads and transfer."""

from yolo_cuda.weights.checkpoint import Checkpoint, read_checkpoint, write_checkpoint
from yolo_cuda.weights.store import build, find_architecture, load, save
from yolo_cuda.weights.transfer import Pretrained, open_pretrained

__all__ = [
    "Checkpoint",
    "Pretrained",
    "build",
    "find_architecture",
    "load",
    "open_pretrained",
    "read_checkpoint",
    "save",
    "write_checkpoint",
]
