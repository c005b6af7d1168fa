"""Chooses the device and the precision, so that users need not."""

import threading
from contextlib import AbstractContextManager
from typing import Any

import torch

from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.torch_internals import cpu_has_bfloat16

PRECISIONS = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def choose_device(device: str | int | torch.device | None = None) -> torch.device:
    """Reads "cpu", "cuda", "cuda:1" or a GPU's number. None and "auto" take the GPU where there is one."""
    name = "auto" if device is None else str(device).lower()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    number = name.removeprefix("cuda:")
    if name != "cuda" and not number.isdecimal():
        raise InputError(f"device must be cpu, cuda, cuda:N or a GPU's number, got {name!r}")
    if not torch.cuda.is_available():
        cause = "this PyTorch is built without CUDA" if torch.version.cuda is None else "PyTorch finds no usable GPU"
        raise InputError(f"device {name} is not available: {cause}")
    index = torch.cuda.current_device() if name == "cuda" else int(number)
    if index >= torch.cuda.device_count():
        raise InputError(f"device {name} is not available: the GPUs are 0 to {torch.cuda.device_count() - 1}")
    return torch.device("cuda", index)


def choose_precision(
    device: torch.device, precision: str | torch.dtype | None = None, training: bool = False
) -> torch.dtype:
    """The dtype of the convolutions. None and "auto" take the fastest that keeps the results.

    Training takes bfloat16 where the hardware has it, since that needs no loss scaling. Inference does not: its eight
    bits of precision shift scores enough to change which boxes are found.
    """
    if precision is None or precision == "auto":
        if training and _has_bfloat16(device):
            return torch.bfloat16
        return torch.float16 if device.type == "cuda" else torch.float32
    name = str(precision).removeprefix("torch.")
    if name not in PRECISIONS:
        raise InputError(f"precision must be auto or one of {', '.join(PRECISIONS)}, got {name!r}")
    return PRECISIONS[name]


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return cpu_has_bfloat16()


class _ExactFloat32:
    """The settings belong to the process, so of several threads the first in changes them and the last out restores."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._before: list[tuple[Any, str]] = []

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                backends: Any = torch.backends
                settings = (backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv, backends.mkldnn.matmul)
                self._before = [(each, was) for each in settings if (was := each.fp32_precision) in ("tf32", "bf16")]
                for setting, _ in self._before:
                    setting.fp32_precision = "ieee"
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                for setting, was in self._before:
                    setting.fp32_precision = was


_exact_float32 = _ExactFloat32()


def exact_float32() -> AbstractContextManager[None]:
    """Within this context float32 keeps its 24 bits. By default, cuDNN rounds it to TF32's 11 from Ampere on."""
    return _exact_float32
