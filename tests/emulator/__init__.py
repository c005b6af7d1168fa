"""Builds the CUDA sources as C++ and runs them on CPU tensors. It proves logic, not speed or memory ordering."""

import contextlib
import fcntl
import importlib.util
import math
import os
import subprocess
import sys
from pathlib import Path

import pybind11
import pytest
import torch

from yolo_cuda.ops import native

ROOT = Path(__file__).resolve().parents[2]
GUARD_BYTES = 4096  # 16 bytes for each thread of a block
POISON = 0xFF  # NaN as floats, -1 as integers
SANITIZE = bool(os.environ.get("YOLO_CUDA_SANITIZE"))


def build():
    """Returns the module. With YOLO_CUDA_SANITIZE it has AddressSanitizer and UBSan, in the CPU kernels too."""
    folder = ROOT / "build" / f"emulator-{sys.implementation.cache_tag}{'-sanitized' if SANITIZE else ''}"
    folder.mkdir(parents=True, exist_ok=True)
    sanitizers = "-g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    settings = {
        "YC_EMULATOR": "ON",
        "CMAKE_CXX_FLAGS": f"-O1 {sanitizers if SANITIZE else ''}",
        "CMAKE_LIBRARY_OUTPUT_DIRECTORY": folder,
        "Python_EXECUTABLE": sys.executable,
        "pybind11_DIR": pybind11.get_cmake_dir(),
    }
    env = {**os.environ, "LD_PRELOAD": "", "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    configure = ["cmake", "-G", "Ninja", "-S", ROOT, "-B", folder, *(f"-D{k}={v}" for k, v in settings.items())]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(configure, check=True, env=env)
        subprocess.run(["cmake", "--build", folder], check=True, env=env)
    spec = importlib.util.spec_from_file_location("_yolo_emulated", next(folder.glob("_yolo_emulated*.so")))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class GuardedMemory:
    """Hands out poisoned tensors between guard bands, to show unwritten outputs and stray writes."""

    def __init__(self):
        self.blocks = []

    def like(self, model):
        block = torch.full((model.nbytes + 2 * GUARD_BYTES,), POISON, dtype=torch.uint8)
        block[:GUARD_BYTES] = block[-GUARD_BYTES:] = 0xA5
        self.blocks.append(block)
        return model.set_(block.untyped_storage(), GUARD_BYTES // model.itemsize, model.shape, model.stride())

    def wrap(self, allocate):
        def guarded(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if not sys._getframe(1).f_globals["__name__"].startswith("yolo_cuda.ops"):
                return tensor
            # AddressSanitizer has guards of its own, which also catch reads.
            return tensor.fill_(math.nan if tensor.is_floating_point() else -1) if SANITIZE else self.like(tensor)

        return guarded

    def scratch(self, size):
        return (
            torch.full((size,), POISON, dtype=torch.uint8)
            if SANITIZE
            else self.like(torch.empty(size, dtype=torch.uint8))
        )

    def check(self):
        for block in self.blocks:
            assert (block[:GUARD_BYTES] == 0xA5).all(), "a kernel wrote before the start of a tensor"
            assert (block[-GUARD_BYTES:] == 0xA5).all(), "a kernel wrote past the end of a tensor"


@contextlib.contextmanager
def using(module):
    """Puts `module` in the extension's place."""

    def forget_native_objects():
        for value in vars(native).values():
            if hasattr(value, "cache_clear"):
                value.cache_clear()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "lib", module)
        forget_native_objects()
        try:
            yield
        finally:
            forget_native_objects()


@contextlib.contextmanager
def running_on(module, emulated):
    """Sends yolo_cuda's calls on CPU tensors to `module`: to its CUDA kernels if `emulated`."""
    memory = GuardedMemory()
    with using(module), pytest.MonkeyPatch.context() as patch:
        if emulated:
            patch.setattr(native, "where", lambda tensor: (0, 0, memory.scratch))
        patch.setattr(torch, "empty_like", memory.wrap(torch.empty_like))
        patch.setattr(torch.Tensor, "new_empty", memory.wrap(torch.Tensor.new_empty))
        yield
    memory.check()
