"""Brings each step's figures to the host a few steps late, so that the host never waits for the step in hand."""

from collections import deque
from collections.abc import Iterator

import torch
from torch import Tensor

GPU_LAG = 4


class AsyncReadback:
    """The lag is a fixed number of steps, so every process acts on the same figures at the same step."""

    def __init__(self, lag: int) -> None:
        self._lag = lag
        self._pending: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()

    def put(self, figures: Tensor) -> None:
        copy, arrived = figures.to("cpu", non_blocking=True), None
        if figures.is_cuda:
            arrived = torch.cuda.Event()
            arrived.record()
        self._pending.append((copy, arrived))

    def take(self, everything: bool = False) -> Iterator[list[float]]:
        while len(self._pending) > (0 if everything else self._lag):
            figures, arrived = self._pending.popleft()
            if arrived is not None:
                arrived.synchronize()
            yield figures.tolist()
