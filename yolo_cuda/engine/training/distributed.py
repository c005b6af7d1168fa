"""The processes that `torchrun` started, or a single one. They exchange only tensors."""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from yolo_cuda.utils.device import choose_device
from yolo_cuda.utils.errors import InputError

_TIMEOUT = timedelta(hours=1)  # the others wait while rank 0 scores and saves


@dataclass(frozen=True)
class ProcessGroup:
    """This process's place in torch's default process group. Alone, its collectives do nothing."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Only rank 0 writes files and prints."""
        return self.rank == 0

    def barrier(self) -> None:
        self.all_gather_rows(torch.zeros(1))

    def all_equal(self, number: int) -> bool:
        return len(self.all_gather_rows(torch.tensor([number])).unique()) == 1

    def all_reduce_mean(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
            values /= self.world_size
        return values

    def broadcast(self, tensors: Iterable[Tensor]) -> None:
        """Overwrites each tensor with rank 0's."""
        for tensor in tensors if self.world_size > 1 else ():
            dist.broadcast(tensor, 0)

    def all_gather_rows(self, rows: Tensor) -> Tensor:
        """Every process's rows in order of rank, on the CPU."""
        if self.world_size == 1:
            return rows.cpu()
        counts = [int(count) for count in self._all_gather(torch.tensor([len(rows)]))]
        padded = torch.cat([rows, rows.new_zeros(max(*counts, 1) - len(rows), *rows.shape[1:])])
        return torch.cat([part[:count] for part, count in zip(self._all_gather(padded), counts, strict=True)]).cpu()

    def _all_gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor, device=self.device) for _ in range(self.world_size)]
        dist.all_gather(parts, tensor.to(self.device))
        return parts


@contextmanager
def process_group(device_name: str | None) -> Iterator[ProcessGroup]:
    """Joins the other processes, unless the caller has, and makes this one's GPU the current one."""
    device = choose_device(device_name)
    was_joined = dist.is_available() and dist.is_initialized()
    world_size = dist.get_world_size() if was_joined else int(os.environ.get("WORLD_SIZE", "1"))
    if world_size > 1 and device.type == "cuda" and "LOCAL_RANK" in os.environ:
        if str(device_name).lower() not in ("none", "auto", "cuda"):
            raise InputError("under torchrun each process takes its own GPU; choose them with CUDA_VISIBLE_DEVICES")
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if world_size > 1 and not was_joined:
            # This module's default arguments are the default group. Imported later, as the optimiser would, they keep
            # the group's threads alive into the interpreter's shutdown, which then aborts.
            import_module("torch.distributed.nn.functional")
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
            atexit.register(_leave)  # not sooner: under torchrun, joining a second time can hang
        yield ProcessGroup(device, dist.get_rank(), world_size) if world_size > 1 else ProcessGroup(device)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
