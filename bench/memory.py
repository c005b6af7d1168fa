"""How much memory a call takes."""

import ctypes
import re
from pathlib import Path

import torch

from bench.case import ON_GPU


def _status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_bytes(call):
    """Beyond what is held before. On a CPU it is the rise in resident memory, which needs Linux and glibc."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = _status_bytes("VmRSS")
    call()
    return _status_bytes("VmHWM") - before


def saved_bytes(call):
    """What autograd saves for the backward pass, besides parameters."""
    storages = {}

    def record(tensor):
        if not isinstance(tensor, torch.nn.Parameter):
            storage = tensor.untyped_storage()
            storages[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        call()
    return sum(storages.values())
