"""All that a run writes and prints while it trains. In every process but rank 0, it does nothing."""

import time
from collections.abc import Mapping
from dataclasses import asdict

from yolo_cuda.data.loader import Batch
from yolo_cuda.engine.training.events import EventLog
from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.saver import Saver
from yolo_cuda.engine.training.state import LOSS_PARTS, RunState
from yolo_cuda.models import Network
from yolo_cuda.reports import pictures
from yolo_cuda.reports.history import plot_history
from yolo_cuda.reports.progress import Display

_SECONDS_BETWEEN_PLOTS = 120


class Recorder:
    def __init__(self, folder: RunFolder, learner: Learner, state: RunState, display: Display) -> None:
        self.folder, self._learner, self._state, self._display = folder, learner, state, display
        self._is_main = learner.group.is_main
        self.saver = Saver(folder, learner.group.device)
        self._events: EventLog | None = EventLog(folder.events)
        self._plotted_at = time.monotonic()

    def close(self) -> None:
        self.saver.close()
        if self._is_main and self._state.history:
            self.folder.write_table(self._state.history)
            plot_history(self.folder.losses, self._state.history)

    def draw_batch(self, batch: Batch) -> None:
        if self._is_main:
            pictures.draw_batch(self.folder.batch, batch, self._learner.model.names)

    def add_baseline(self, model: Network) -> None:
        if self._is_main:
            self._save_best(model, self._state.start["AP"])
            title = "best so far" if self._state.history else "starting weights"
            self._display.say(f"{title}{_columns(self._state.start)}  best")

    def add_epoch(self, row: dict[str, float], steps: int) -> None:
        self._state.history.append(row)
        if not self._is_main:
            return
        if is_best := "AP" in row and self._state.is_best(row["AP"]):
            self._save_best(self._learner.average, row["AP"])
        self.folder.write_table(self._state.history)
        self._log_events()
        if time.monotonic() - self._plotted_at > _SECONDS_BETWEEN_PLOTS:
            plot_history(self.folder.losses, self._state.history)
            self._plotted_at = time.monotonic()

        epochs = self._learner.settings.epochs
        line = (
            f"epoch {row['epoch']:{len(str(epochs))}}/{epochs}{_columns(row)}  {row['images_per_second']:.0f} images/s"
        )
        skipped = f"  {row['skipped_steps']} of {steps} steps skipped (not finite)" if row["skipped_steps"] else ""
        self._display.say(f"{line}{'  best' * is_best}{skipped}")

    def save_last(self) -> None:
        """A finished run drops the optimiser, which is three quarters of the file."""
        if self._is_main:
            state, learner = self._state, self._learner
            state.scaler = learner.scaler_state()
            self.saver.save_last(learner.average, {} if state.finished else learner.tensors(), asdict(state))

    def _save_best(self, model: Network, ap: float) -> None:
        self._state.best_ap = ap
        self.saver.save_best(model, {"epoch": len(self._state.history), "AP": ap})

    def _log_events(self) -> None:
        try:
            if self._events:
                self._events.update(self._state.history)
        except OSError as error:
            self._events = None
            self._display.say(f"warning: the run goes on without TensorBoard's log: {error}")


def _columns(figures: Mapping[str, float]) -> str:
    return "".join(f"  {key} {figures[key]:6.3f}" for key in (*LOSS_PARTS, "AP50", "AP") if key in figures)
