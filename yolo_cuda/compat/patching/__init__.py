"""Puts the kernels into other YOLO packages. `patcher` does the replacing; each package has a module of its pieces."""

from yolo_cuda.compat.patching.patcher import Patch, patch, unpatch

__all__ = ["Patch", "patch", "unpatch"]
