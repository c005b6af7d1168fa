"""A pretend GPU: tensors report cuda:N and obey CUDA's rules, while their data stays on the CPU.

It runs the Python side of the GPU path, and counts its operations and host syncs. It has no graphs, no compiler, no
NCCL and no cuDNN, and it says nothing about speed.
"""

import contextlib

import pytest
import torch

from tests import emulator
from tests.pretend_gpu import runtime
from tests.pretend_gpu.kernels import Kernels
from tests.pretend_gpu.modes import modes
from tests.pretend_gpu.state import Counts, call, queue
from yolo_cuda.ops import native


class PretendGpu:
    device = torch.device("cuda", 0)

    def __init__(self):
        self.major = 9  # of the compute capability; below 8 there is no bfloat16
        self.seeds = dict.fromkeys(range(runtime.GPUS), 0)

    @contextlib.contextmanager
    def counting(self):
        """Yields the `Counts` of all that any thread does inside."""
        queue.counters.append(counts := Counts())
        try:
            yield counts
        finally:
            queue.counters.remove(counts)


@contextlib.contextmanager
def installed(emulated_module=None):
    """Runs the CUDA kernels of `emulated_module` or, without it, the much quicker CPU kernels."""
    gpu = PretendGpu()
    queue.__init__()
    call.current_device = 0
    with pytest.MonkeyPatch.context() as patch:
        runtime.replace_tensor_attributes(patch)
        runtime.replace_cuda(patch, gpu)
        runtime.replace_internals(patch)
        patch.setattr(torch, "compile", lambda *_, **__: pytest.skip("the pretend GPU has no compiler"))
        patch.setattr(torch.library, "opcheck", lambda *_, **__: pytest.skip("the pretend GPU has no compiler"))
        with emulator.using(Kernels(emulated_module or native.lib, emulated_module is not None)), modes():
            yield gpu
