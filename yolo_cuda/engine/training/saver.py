"""Writes `best` and `last` from copies in memory, so that a GPU trains on meanwhile."""

import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.models import Network
from yolo_cuda.weights import write_checkpoint

MAX_SAVING_SHARE = 0.1  # of the time: a GPU can run a small epoch faster than `last` is written
MAX_UNSAVED_SECONDS = 600  # within an epoch


class Saver:
    """Files are written in order, so `last` never gets ahead of `best`: a run resumed from it loses no best epoch.

    A failed write raises from a later call.
    """

    def __init__(self, folder: RunFolder, device: torch.device) -> None:
        self._folder, self._device = folder, device
        self._thread = ThreadPoolExecutor(1)
        self._writes: deque[Future[None]] = deque()
        self._unwritten_best: deque[Callable[[], None]] = deque(maxlen=1)  # a better one takes its place
        self._saved_at, self._saving_took = time.monotonic(), 0.0

    def close(self) -> None:
        self._thread.shutdown()
        self.wait()

    def wait(self) -> None:
        while self._writes:
            self._writes.popleft().result()

    def save_best(self, model: Network, metadata: dict[str, Any]) -> None:
        self._unwritten_best.append(self._snapshot(self._folder.best, model, {}, metadata))
        self._submit(self._write_best)

    def is_last_due(self, ends_epoch: bool) -> bool:
        unsaved = time.monotonic() - self._saved_at
        return unsaved > (self._saving_took / MAX_SAVING_SHARE if ends_epoch else MAX_UNSAVED_SECONDS)

    def save_last(self, model: Network, tensors: Mapping[str, Tensor], metadata: dict[str, Any]) -> None:
        began, earlier = time.monotonic(), list(self._writes)
        write = self._snapshot(self._folder.last, model, tensors, metadata)

        def write_last() -> None:
            for each in earlier:  # if `best` could not be written, `last` stays behind too
                each.result()
            write()
            self._saving_took, self._saved_at = time.monotonic() - began, time.monotonic()

        self._saved_at = float("inf")  # no other is due until this one is on the disk
        self._submit(write_last)

    def _write_best(self) -> None:
        if self._unwritten_best:
            self._unwritten_best.pop()()

    def _submit(self, write: Callable[[], None]) -> None:
        self._writes.append(self._thread.submit(write))
        # On a CPU nothing is idle meanwhile, so there is nothing to gain by going on.
        while self._writes and (self._writes[0].done() or self._device.type == "cpu"):
            self._writes.popleft().result()

    def _snapshot(
        self, path: Path, model: Network, tensors: Mapping[str, Tensor], metadata: dict[str, Any]
    ) -> Callable[[], None]:
        """A function that writes things as they are now."""
        weights, tensors = (
            {name: tensor.to("cpu", non_blocking=True, copy=True) for name, tensor in each.items()}
            for each in (model.state_dict(), tensors)
        )
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        about_model, metadata = dict(model.metadata), deepcopy(metadata)

        def write() -> None:
            copy = Network.from_state(model.architecture, weights, model.names)
            copy.metadata = about_model
            write_checkpoint(path, copy, tensors, metadata)

        return write
