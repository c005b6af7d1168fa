"""Stand-ins for `torch.cuda`, and for the other parts of torch that ask a tensor's device in C++."""

import contextlib
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch import Tensor

from tests.pretend_gpu.modes import Placement, modes
from tests.pretend_gpu.state import HOST, Base, call, is_pinned, place, place_of, queue, storage

GPUS = 2


class Event:
    def __init__(self, *_, **__):
        self.position = self.time = 0

    def record(self, stream=None):
        self.position, self.time = queue.position, time.perf_counter()

    def synchronize(self):
        queue.wait_for_event(self.position)

    def elapsed_time(self, end):
        return 1e3 * (end.time - self.time)


class Stream:
    """All streams are one."""

    def __init__(self, *_, **__):
        self.wait_stream = self.wait_event = lambda other: None

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        queue.sync("synchronize")


@contextlib.contextmanager
def _on_device(device):
    before = call.current_device
    _set_device(device)
    try:
        yield
    finally:
        call.current_device = before


def _set_device(device):
    index = device if isinstance(device, int) else place_of(device or "cuda")
    if index >= 0:
        call.current_device = index


def _pin_memory(tensor):
    if is_pinned(tensor):
        return tensor
    copy = tensor.clone()
    storage(copy).pinned = True
    return copy


def replace_tensor_attributes(patch):
    def device(tensor):
        return Base.device.__get__(tensor) if place(tensor) == HOST else torch.device("cuda", place(tensor))

    attributes = {
        "device": property(device),
        "is_cuda": property(lambda tensor: place(tensor) != HOST),
        "is_cpu": property(lambda tensor: device(tensor).type == "cpu"),
        "get_device": place,
        "record_stream": lambda *_: None,
        "pin_memory": _pin_memory,
        "is_pinned": is_pinned,
    }
    for name, value in attributes.items():
        patch.setattr(Tensor, name, value)


def replace_cuda(patch, gpu):
    properties = SimpleNamespace(name="Pretend GPU", minor=0, total_memory=2**36, multi_processor_count=132)
    constants = {
        "is_available": True,
        "device_count": GPUS,
        "get_device_name": properties.name,
        "current_stream": Stream(),
        "mem_get_info": (properties.total_memory,) * 2,
        "is_current_stream_capturing": False,
        **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved"), 0),
        **dict.fromkeys(("reset_peak_memory_stats", "empty_cache", "_sleep")),
    }
    functions = {name: lambda *_, value=value, **__: value for name, value in constants.items()} | {
        "Event": Event,
        "Stream": Stream,
        "CUDAGraph": lambda: pytest.skip("the pretend GPU has no graphs"),
        "stream": contextlib.nullcontext,
        "device": _on_device,
        "set_device": _set_device,
        "current_device": lambda: call.current_device,
        "synchronize": lambda *_: queue.sync("synchronize"),
        "set_sync_debug_mode": lambda mode: setattr(queue, "forbids_syncs", mode == "error"),
        "get_device_capability": lambda *_: (gpu.major, 0),
        "get_device_properties": lambda *_: SimpleNamespace(major=gpu.major, **vars(properties)),
        "is_bf16_supported": lambda *_, **__: gpu.major >= 8,
        # A generator's state is just its seed: random numbers themselves come from the CPU's.
        "manual_seed": lambda seed: gpu.seeds.update({call.current_device: seed}),
        "manual_seed_all": lambda seed: gpu.seeds.update(dict.fromkeys(range(GPUS), seed)),
        "get_rng_state": lambda device="cuda": gpu.seeds[place_of(device)],
        "set_rng_state": lambda state, device="cuda": gpu.seeds.update({place_of(device): state}),
    }
    for name, value in functions.items():
        patch.setattr(torch.cuda, name, value)
    patch.setattr(torch.accelerator, "is_available", lambda: False)
    patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 0, raising=False)


def replace_internals(patch):
    def around(owner, name, wrapper):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    around(torch.autocast, "__init__", _autocast)
    around(torch, "is_autocast_enabled", lambda run, device_type=None: run("cpu"))
    around(torch, "get_autocast_dtype", lambda run, device_type: run("cpu"))
    around(torch.nn.functional, "interpolate", _interpolate)
    around(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
    around(torch._C, "_len_torch_dispatch_stack", lambda run: max(run() - 1, 0))  # ours is not a tracer
    around(torch.autograd, "_engine_run_backward", _backward)
    around(threading.Thread, "_bootstrap_inner", _in_modes)


def _autocast(init, self, device_type, dtype=None, *args, **kwargs):
    init(self, "cpu", dtype or (torch.float16 if device_type == "cuda" else None), *args, **kwargs)


def _interpolate(run, x, *args, **kwargs):
    """CUDA's autocast widens it."""
    return run(x.float() if x.is_cuda and torch.is_autocast_enabled("cpu") else x, *args, **kwargs)


def _group_by_device(run, *args):
    return {(lists[0][0].device, dtype): (lists, indices) for (_, dtype), (lists, indices) in run(*args).items()}


def _backward(run, roots, grads, *args, **kwargs):
    """Autograd's own temporaries carry no mark, so mixing is let through. Each gradient goes where its input is."""
    before, call.may_mix = call.may_mix, True
    try:
        with Placement():
            results = run(roots, grads, *args, **kwargs)
    finally:
        call.may_mix = before
    for result, source in zip(results or (), args[2], strict=False):
        if isinstance(result, Tensor) and isinstance(source, Tensor) and place(result) != place(source):
            result.data = result.detach().clone()
            storage(result).place = place(source)
    return results


def _in_modes(run, *args):
    with modes():
        return run(*args)
