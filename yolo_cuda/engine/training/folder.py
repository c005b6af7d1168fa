"""The folder that a run writes to, and reads to resume."""

import csv
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from yolo_cuda.engine.evaluation.report import REPORT_FILES
from yolo_cuda.engine.training.state import LOSS_PARTS, VALIDATION_FIGURES, RunState
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, claim_free_name, replacing
from yolo_cuda.weights import Checkpoint, read_checkpoint

RUNS = Path("runs")
COLUMNS = ("epoch", *LOSS_PARTS, *VALIDATION_FIGURES, "lr", "skipped_steps", "images_per_second")


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.best, self.last = self.path / "best.safetensors", self.path / "last.safetensors"
        self.table, self.events = self.path / "results.csv", self.path / "tensorboard"
        self.losses, self.batch = self.path / "losses.png", self.path / "batch.jpg"
        self.train_list, self.val_list = self.path / "train_photos.txt", self.path / "val_photos.txt"
        self.failure = self.path / "failure.txt"

    @classmethod
    def latest(cls) -> "RunFolder":
        """The folder under `runs` that was written to last."""
        if not (checkpoints := list(RUNS.glob("train*/last.safetensors"))):
            raise InputError(f"{RUNS}: there is no run to resume; give its folder as out (--out)")
        return cls(max(checkpoints, key=lambda path: path.stat().st_mtime).parent)

    def require_unused(self) -> None:
        """A run that failed, or saved no step, is no obstacle: the corrected command must be accepted."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: not a folder")
        if (files := self._files()) and not self._came_to_nothing():
            advice = "continue it with resume (--resume), or give another folder as out (--out)"
            raise InputError(f"{self.path}: {files[0].name} is from an earlier run; {advice}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / ".lock", timeout=0))
            except Timeout:
                raise InputError(f"{self.path}: another run is writing to this folder") from None
            for cut_off in self.path.glob(".partial-*.safetensors"):
                cut_off.unlink()
            yield

    def make_room(self) -> Path | None:
        """Moves the files of a failed run into a folder of their own, and returns that."""
        self.require_unused()
        if not (files := self._files()):
            return None
        aside = claim_free_name(self.path / "failed", "/")
        for path in files:
            path.rename(aside / path.name)
        return aside

    def mark_failed(self, error: Exception) -> None:
        with suppress(OSError):  # a full disk must not hide the error
            self.failure.write_text(f"{error}\n", "utf-8", "backslashreplace")

    def read_last(self) -> tuple[Checkpoint, RunState]:
        if not self.last.exists():
            raise InputError(f"{self.last}: no such file, so there is nothing to resume; start without resume")
        checkpoint = read_checkpoint(self.last)
        try:
            state = RunState.from_json(checkpoint.metadata)
        except (TypeError, ValueError):
            raise InputError(f"{self.last}: it holds a model, but no sound state of a training run") from None
        if self.best.exists():  # it may be newer, and must not give way to a worse one
            best_ap = read_checkpoint(self.best, extra_tensors=False).metadata.get("AP")
            state.best_ap = best_ap if isinstance(best_ap, float) else state.best_ap
        else:
            state.best_ap, state.start = -1.0, {}
        return checkpoint, state

    def write_table(self, history: list[dict[str, float]]) -> None:
        with replacing(self.table) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS)
            writer.writeheader()
            writer.writerows({key: f"{row[key]:.6g}" for key in COLUMNS if key in row} for row in history)

    def write_lists(self, train: list[Path], val: list[Path]) -> None:
        for path, photos in ((self.train_list, train), (self.val_list, val)):
            with replacing(path) as partial:
                partial.write_bytes(b"".join(os.fsencode(photo.absolute()) + b"\n" for photo in photos))

    def _files(self) -> list[Path]:
        paths = [*vars(self).values(), *(self.path / name for name in REPORT_FILES)]
        return [path for path in paths if path != self.path and path.exists()]

    def _came_to_nothing(self) -> bool:
        if self.failure.exists():
            return True
        with suppress(InputError):
            return read_checkpoint(self.last, extra_tensors=False).metadata.get("step") == 0
        return False
