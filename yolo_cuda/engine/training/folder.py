"""The folder that a run writes to, and reads to resume."""

import csv
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from yolo_cuda.engine.training.state import LOSS_PARTS, RunState
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, replacing, unused_folder
from yolo_cuda.weights import Checkpoint, read_checkpoint

RUNS = Path("runs")
COLUMNS = ("epoch", *LOSS_PARTS, "AP", "AP50", "AP75", "lr", "images_per_second")


class RunFolder:
    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.best, self.last = self.path / "best.safetensors", self.path / "last.safetensors"
        self.table, self.events = self.path / "results.csv", self.path / "tensorboard"
        self.losses, self.curves = self.path / "losses.png", self.path / "precision_recall.png"
        self.batch, self.predictions = self.path / "batch.jpg", self.path / "predictions.jpg"

    @classmethod
    def for_run(cls, out: PathLike | None, resume: bool) -> "RunFolder":
        """Without `out`: a new folder under `runs`, or to resume, the one there that was written to last."""
        if out is not None or not resume:
            return cls(unused_folder(RUNS / "train") if out is None else out)
        if not (checkpoints := list(RUNS.glob("train*/last.safetensors"))):
            raise InputError(f"{RUNS}: there is no run to resume; give its folder as out (--out)")
        return cls(max(checkpoints, key=lambda path: path.stat().st_mtime).parent)

    def require_unused(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path}: not a folder")
        for path in vars(self).values():
            if path != self.path and path.exists():
                advice = "continue it with resume (--resume), or give another folder as out (--out)"
                raise InputError(f"{self.path}: {path.name} is from an earlier run; {advice}")

    @contextmanager
    def claimed(self, resume: bool) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock however the process ends."""
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(FileLock(self.path / ".lock", timeout=0))
            except Timeout:
                raise InputError(f"{self.path}: another run is writing to this folder") from None
            if not resume:
                self.require_unused()
            for cut_off in self.path.glob(".partial-*.safetensors") if resume else ():
                cut_off.unlink()
            yield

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
            state.best_ap = -1.0
        return checkpoint, state

    def write_table(self, history: list[dict[str, float]]) -> None:
        with replacing(self.table) as partial, partial.open("w", newline="") as file:
            writer = csv.DictWriter(file, COLUMNS)
            writer.writeheader()
            writer.writerows({key: f"{row[key]:.6g}" for key in COLUMNS if key in row} for row in history)
