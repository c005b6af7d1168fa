"""The steps and epochs of a run, with validation and checkpoints between them."""

import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import chain

import torch

from yolo_cuda.data.dataset import usable_cores
from yolo_cuda.data.loader import Batch, Loader
from yolo_cuda.engine.evaluation.metrics import score
from yolo_cuda.engine.evaluation.scoring import detect_split, scoring_detector
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.recorder import Recorder
from yolo_cuda.engine.training.relay import GPU_LAG, Relay
from yolo_cuda.engine.training.schedule import Schedule
from yolo_cuda.engine.training.start import Data
from yolo_cuda.engine.training.state import LOSS_PARTS, RunState
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.threads import run_ahead

MAX_FAILED_STEPS = 12  # in a row; float16 may need a few to find its loss scale
MAX_WORKERS = 16
_STEPS_BETWEEN_PAUSES = 500
_PACKERS, _BATCHES_AHEAD = 2, 3


class Loop:
    def __init__(self, learner: Learner, data: Data, state: RunState, recorder: Recorder, display: Display) -> None:
        self._learner, self._data, self._state = learner, data, state
        self._recorder, self._display = recorder, display
        self._settings, self._team = learner.settings, learner.team
        self._schedule = Schedule(self._settings, len(data.train), learner.model.architecture)
        self._relay = Relay(GPU_LAG if self._team.device.type == "cuda" else 0)
        self._stop_asked = self._stop_agreed = False
        self._timed_from = (time.perf_counter(), state.step)

    def run(self) -> None:
        """Trains to the end. On Ctrl-C or SIGTERM it finishes the step in hand, saves and raises KeyboardInterrupt."""
        state, schedule = self._state, self._schedule
        with self._stopping_gently(), self._batches() as batches, self._display.bar(state.step) as update:
            while state.step < schedule.steps:
                figures = self._learner.step(batches, state.step, schedule.learning_rate(state.step))
                state.step += 1
                self._relay.send(self._team.mean(torch.cat([figures, figures.new_full((1,), self._stop_asked)])))
                ends_epoch = state.step % schedule.steps_per_epoch == 0
                self._take_figures(everything=False)
                # Only here does the host wait for the device, and every process does so at the same step.
                if ends_epoch or self._stop_agreed or state.step % _STEPS_BETWEEN_PAUSES == 0:
                    self._pause(ends_epoch)
                self._show(update)

    def _take_figures(self, everything: bool) -> None:
        for *losses, gradient_norm, stop in self._relay.receive(everything):
            self._state.count(losses, gradient_norm)
            self._stop_agreed |= stop > 0
            is_over = self._state.step == self._schedule.steps
            if self._state.failed_steps >= (2 if is_over else MAX_FAILED_STEPS):
                raise self._diverged(losses)

    def _diverged(self, losses: list[float]) -> InputError:
        parts = [part for part, loss in zip(LOSS_PARTS, losses, strict=True) if not math.isfinite(loss)]
        what = f"the loss ({', '.join(parts)})" if parts else "the gradient"
        lr = self._schedule.learning_rate(self._state.step - 1)
        advice = "a lower lr" + (" or precision float32" if self._learner.dtype == torch.float16 else "")
        return InputError(
            f"{what} was not finite for {self._state.failed_steps} steps in a row, up to step {self._state.step} at "
            f"learning rate {lr:.3g}; try {advice}. The last good checkpoint is {self._recorder.folder.last}"
        )

    def _close_epoch(self) -> None:
        state, epoch = self._state, self._state.step // self._schedule.steps_per_epoch
        row = {"epoch": epoch, **state.mean_losses(), "lr": self._schedule.learning_rate(state.step - 1)}
        row["images_per_second"] = self._speed()
        is_due = epoch % self._settings.val_every == 0 and not state.failed_steps
        if is_due or epoch == self._settings.epochs:
            row |= self._validate()
        state.close_epoch(row)
        self._recorder.add_epoch(row)
        self._timed_from = (time.perf_counter(), state.step)

    def _validate(self) -> dict[str, float]:
        team, val, average = self._team, self._data.val, self._learner.average
        team.copy_from_leader(average.buffers())
        # Scoring follows every epoch, so on a CPU it takes training's quicker precision.
        detector = scoring_detector(average, team.device, self._learner.dtype if team.device.type == "cpu" else None)
        share = detect_split(detector, val, range(team.rank, len(val), team.size), self._display)
        detections = team.concatenate(torch.from_numpy(share)).numpy()
        if not team.is_leader:
            return {}
        figures = score(val, self._data.names, detections).to_dict()
        return {key: figures[key] for key in ("AP", "AP50", "AP75")}

    def _pause(self, ends_epoch: bool) -> None:
        self._take_figures(everything=True)
        if ends_epoch:
            self._close_epoch()
        if self._state.step == self._schedule.steps:
            return
        if not self._state.failed_steps and (self._stop_agreed or self._recorder.is_save_due(ends_epoch)):
            self._recorder.save_last()
        if self._stop_agreed:
            self._display.say(f"Stopped; --resume continues from {self._recorder.folder.last}")
            self._team.meet()
            raise KeyboardInterrupt

    def _speed(self) -> float:
        since, first_step = self._timed_from
        return (self._state.step - first_step) * self._schedule.photos_per_step / (time.perf_counter() - since)

    def _show(self, update: Callable[..., None]) -> None:
        step, schedule = self._state.step, self._schedule
        if losses := "  ".join(f"{part} {loss:.2f}" for part, loss in self._state.mean_losses().items()):
            losses += f"  {self._speed():.0f} images/s"
        epoch = min(step // schedule.steps_per_epoch + 1, self._settings.epochs)
        update(f"epoch {epoch}/{self._settings.epochs}", step, schedule.steps, losses)

    @contextmanager
    def _batches(self) -> Iterator[Iterator[Batch]]:
        settings, team = self._settings, self._team
        threads = settings.workers or max(1, min(MAX_WORKERS, usable_cores() // team.size))
        size, cache_bytes = self._learner.model.input_size, int(settings.cache_gb * 2**30)
        with closing(Loader(self._data.train, size, team.device, threads, cache_bytes)) as loader:
            jobs = (partial(loader.prepare, order) for order in self._schedule.orders(self._state.step, team))
            with closing(run_ahead(jobs, _PACKERS, _BATCHES_AHEAD)) as prepared:
                batches = (loader.finish(*each) for each in prepared)
                if self._state.step == 0:
                    self._recorder.draw_batch(first := next(batches))
                    yield chain([first], batches)
                else:
                    yield batches

    @contextmanager
    def _stopping_gently(self) -> Iterator[None]:
        def ask_to_stop(number: int, frame: object) -> None:
            if self._stop_asked and self._team.size == 1:  # torchrun repeats a signal that its workers already had
                raise KeyboardInterrupt
            self._stop_asked = True

        is_main = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, ask_to_stop) for number in (signal.SIGINT, signal.SIGTERM) if is_main}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler or signal.SIG_DFL)
