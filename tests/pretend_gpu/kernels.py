"""The extension as the pretend GPU runs it."""

import ctypes
import inspect

import torch

from tests.pretend_gpu.state import HOST, place, queue, tensors


class Kernels:
    """Sends calls on the pretend GPU to the emulated CUDA kernels or, without them, to the CPU's.

    Only the emulator knows a call's launches and syncs. Without it each call counts as one launch.
    """

    def __init__(self, module, is_emulated):
        self._module = module
        self._counts = (
            (ctypes.c_int64 * 2).in_dll(ctypes.CDLL(module.__file__), "emulator_counts") if is_emulated else None
        )

    def __getattr__(self, name):
        found = getattr(self._module, name)
        return (lambda *args, **kwargs: self._call(name, found, args, kwargs)) if inspect.isroutine(found) else found

    def _call(self, name, function, args, kwargs):
        on_gpu = bool(args) and type(args[0]) is tuple and callable(args[0][-1])
        if {place(value) for value in tensors(args, kwargs)} - {args[0][0] if on_gpu else HOST}:
            raise RuntimeError(f"CUDA error: an illegal memory access: {name} got a tensor of another device")
        if not on_gpu:
            return function(*args, **kwargs)
        if self._counts is None:
            result = function(torch.get_num_threads(), *args[1:], **kwargs)
            launches, syncs = 1, int(result is not None)  # a result can only have been read back
        else:
            before = list(self._counts)
            result = function((0, *args[0][1:]), *args[1:], **kwargs)
            launches, syncs = (now - then for now, then in zip(self._counts, before, strict=True))
        queue.count(f"yolo_cuda {name}", launches)
        for _ in range(syncs):
            queue.sync(name)
        return result
