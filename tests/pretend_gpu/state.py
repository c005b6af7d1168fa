"""Where each tensor is, which copies are under way, and what has been counted.

A tensor is on a GPU if its storage carries that GPU's number. So its type stays Tensor, and its views follow it.
"""

import os
import sys
import threading
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_leaves

HOST = -1
Base = torch._C.TensorBase  # has the attributes that are replaced on Tensor
_NOT_CALLERS = (str(Path(__file__).parent) + os.sep, str(Path(torch.__file__).parent) + os.sep)


class _Call(threading.local):
    current_device = 0
    target = HOST  # where the results of the call in hand go
    is_explicit = False  # whether the caller named `target`
    may_mix = False  # inside torch's own code, whose temporaries carry no mark


call = _Call()


def storage(tensor):
    with torch._C.DisableTorchFunction():
        has_one = tensor.layout == torch.strided and Base.is_cpu.__get__(tensor) and torch._C._has_storage(tensor)
        return tensor.untyped_storage() if has_one else SimpleNamespace()


def place(tensor):
    """HOST, or a GPU's number."""
    return getattr(storage(tensor), "place", HOST)


def is_pinned(tensor):
    return getattr(storage(tensor), "pinned", False)


def place_of(device):
    """None for a device that is no concern of ours, such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    return {"cpu": HOST, "cuda": call.current_device if device.index is None else device.index}.get(device.type)


def tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


@dataclass(eq=False)
class Counts:
    operations: Counter = field(default_factory=Counter)  # launches and copies, by name
    syncs: Counter = field(default_factory=Counter)  # waits for the whole stream, by kind and source line
    event_waits: Counter = field(default_factory=Counter)  # waits for earlier work only


@dataclass
class _Copy:
    number: int
    host_tensor: torch.Tensor
    sent_bytes: bytes | None  # None on the way to the host


class Queue:
    """The stream. Its work is done at once, but the host may rely on that only after a wait."""

    def __init__(self):
        self.counters, self.copies, self.position, self.forbids_syncs = [], [], 0, False

    def count(self, name, times=1):
        for counts in self.counters:
            counts.operations[name] += times

    def start_copy(self, host_tensor, to_host):
        """Pageable memory is read before the call returns, so only a pinned source can change under the copy."""
        if to_host or is_pinned(host_tensor):
            self.position += 1
            self.copies.append(_Copy(self.position, host_tensor, None if to_host else _content(host_tensor)))

    def check_arrived(self, values):
        pending = [storage(copy.host_tensor) for copy in self.copies if copy.sent_bytes is None]
        if any(storage(value) is each for each in pending for value in values):
            raise RuntimeError("pretend GPU: a non_blocking copy to the host was read before it was waited for")

    def sync(self, kind):
        for counts in self.counters:
            counts.syncs[f"{kind} at {_caller()}"] += 1
        self._finish(self.position)
        if self.forbids_syncs:
            raise RuntimeError(f"called a synchronizing CUDA operation ({kind})")

    def wait_for_event(self, position):
        for counts in self.counters:
            counts.event_waits[_caller()] += 1
        self._finish(position)

    def _finish(self, position):
        done = [copy for copy in self.copies if copy.number <= position]
        self.copies = self.copies[len(done) :]
        if any(copy.sent_bytes not in (None, _content(copy.host_tensor)) for copy in done):
            raise RuntimeError("pretend GPU: a pinned tensor changed while a non_blocking copy was reading it")


queue = Queue()


def _content(tensor):
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        return tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"
