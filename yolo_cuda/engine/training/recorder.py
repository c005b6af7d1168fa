"""All that a run writes while it trains. In every process but the leader, it writes nothing."""

import time
from dataclasses import asdict

from torch.utils.tensorboard import SummaryWriter

from yolo_cuda.data.loader import Batch
from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.state import LOSS_PARTS, RunState
from yolo_cuda.reports import pictures
from yolo_cuda.reports.plots import plot_history
from yolo_cuda.reports.progress import Display
from yolo_cuda.weights import write_checkpoint

MAX_SAVING_SHARE = 0.1  # of the time: a GPU can run a small epoch faster than a checkpoint is written
MAX_UNSAVED_SECONDS = 600  # within an epoch
_SECONDS_BETWEEN_PLOTS = 120
_TAGS = {part: f"loss/{part}" for part in LOSS_PARTS} | {key: f"val/{key}" for key in ("AP", "AP50", "AP75")}


class Recorder:
    def __init__(self, folder: RunFolder, learner: Learner, state: RunState, display: Display) -> None:
        self.folder, self._learner, self._state, self._display = folder, learner, state, display
        self._is_leader = learner.team.is_leader
        self._saved_at = self._plotted_at = time.monotonic()
        self._saving_took = 0.0
        self._events: SummaryWriter | None = None

    def close(self) -> None:
        if self._events:
            self._events.close()
            plot_history(self.folder.losses, self._state.history)

    def draw_batch(self, batch: Batch) -> None:
        if self._is_leader:
            pictures.draw_batch(self.folder.batch, batch, self._learner.model.names)

    def add_epoch(self, row: dict[str, float]) -> None:
        if not self._is_leader:
            return
        state, epoch = self._state, int(row["epoch"])
        if is_best := "AP" in row and row["AP"] >= state.best_ap:
            state.best_ap = row["AP"]
            metadata = {"epoch": epoch, "AP": row["AP"], "trained_on": state.trained_on}
            write_checkpoint(self.folder.best, self._learner.average, metadata=metadata)
        self.folder.write_table(state.history)
        # Purging hides the epochs that a killed run logged after its last checkpoint.
        self._events = self._events or SummaryWriter(
            str(self.folder.events.absolute()), purge_step=epoch, flush_secs=10
        )
        for key in row.keys() - {"epoch"}:
            self._events.add_scalar(_TAGS.get(key, f"run/{key}"), row[key], epoch)
        if time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS:
            plot_history(self.folder.losses, state.history)
            self._plotted_at = time.monotonic()

        epochs = self._learner.settings.epochs
        figures = "".join(f"  {key} {row[key]:6.3f}" for key in (*LOSS_PARTS, "AP50", "AP") if key in row)
        speed = f"  {row['images_per_second']:.0f} images/s"
        self._display.say(f"epoch {epoch:{len(str(epochs))}}/{epochs}{figures}{speed}{'  best' * is_best}")

    def is_save_due(self, ends_epoch: bool) -> bool:
        unsaved = time.monotonic() - self._saved_at
        return unsaved > (self._saving_took / MAX_SAVING_SHARE if ends_epoch else MAX_UNSAVED_SECONDS)

    def save_last(self) -> None:
        """A finished run drops the optimiser, which is three quarters of the file."""
        if self._is_leader:
            began, state, learner = time.monotonic(), self._state, self._learner
            state.scaler = learner.scaler_state()
            tensors = None if state.finished else learner.tensors()
            write_checkpoint(self.folder.last, learner.average, tensors, asdict(state))
            self._saved_at = time.monotonic()
            self._saving_took = self._saved_at - began
