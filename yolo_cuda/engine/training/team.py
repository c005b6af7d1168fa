"""The processes that `torchrun` started, or a single one. They exchange only tensors."""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from yolo_cuda.utils.device import choose_device
from yolo_cuda.utils.errors import InputError

_TIMEOUT = timedelta(hours=1)  # the others wait while the leader scores and saves


@dataclass(frozen=True)
class Team:
    device: torch.device
    rank: int = 0
    size: int = 1

    @property
    def is_leader(self) -> bool:
        """Only the leader writes files and prints."""
        return self.rank == 0

    def meet(self) -> None:
        """Waits for the others, such as for the leader to finish a file."""
        self.concatenate(torch.zeros(1))

    def agrees_on(self, number: int) -> bool:
        return len(self.concatenate(torch.tensor([number])).unique()) == 1

    def mean(self, values: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(values)
            values /= self.size
        return values

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            dist.broadcast(tensor, 0)

    def concatenate(self, rows: Tensor) -> Tensor:
        """Every process's rows in order of rank, on the CPU."""
        if self.size == 1:
            return rows.cpu()
        counts = [int(count) for count in self._gather(torch.tensor([len(rows)]))]
        padded = torch.cat([rows, rows.new_zeros(max(*counts, 1) - len(rows), *rows.shape[1:])])
        return torch.cat([part[:count] for part, count in zip(self._gather(padded), counts, strict=True)]).cpu()

    def _gather(self, tensor: Tensor) -> list[Tensor]:
        parts = [torch.empty_like(tensor, device=self.device) for _ in range(self.size)]
        dist.all_gather(parts, tensor.to(self.device))
        return parts


@contextmanager
def joined_team(device_name: str | None) -> Iterator[Team]:
    device = choose_device(device_name)
    was_joined = dist.is_available() and dist.is_initialized()
    size = dist.get_world_size() if was_joined else int(os.environ.get("WORLD_SIZE", "1"))
    if size > 1 and device.type == "cuda" and "LOCAL_RANK" in os.environ:
        if str(device_name).lower() not in ("none", "auto", "cuda"):
            raise InputError("under torchrun each process takes its own GPU; choose them with CUDA_VISIBLE_DEVICES")
        device = choose_device(f"cuda:{os.environ['LOCAL_RANK']}")
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if size > 1 and not was_joined:
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_TIMEOUT)
            atexit.register(_leave)  # not sooner: under torchrun, joining a second time can hang
        yield Team(device, dist.get_rank(), size) if size > 1 else Team(device)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
