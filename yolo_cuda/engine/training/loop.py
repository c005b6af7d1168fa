"""The steps and epochs of a run, with validation and checkpoints between them."""

import math
import signal
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from itertools import chain

import torch

from yolo_cuda.data.loader import Batch, Loader
from yolo_cuda.engine.training.readback import GPU_LAG, AsyncReadback
from yolo_cuda.engine.training.recorder import Recorder
from yolo_cuda.engine.training.session import Session
from yolo_cuda.engine.training.state import LOSS_PARTS
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.progress import UpdateBar
from yolo_cuda.utils.signals import on_stop_signal
from yolo_cuda.utils.threads import usable_cores

MAX_FAILED_STEPS = 12  # in a row; float16 may need a few to find its loss scale
MAX_WORKERS = 16
_STEPS_BETWEEN_PAUSES = 500


class Loop:
    def __init__(self, session: Session, recorder: Recorder, display: Display) -> None:
        self._learner, self._data, self._schedule, self._state, self._validator, self._baseline = session
        self._recorder, self._display = recorder, display
        self._settings, self._group = self._learner.settings, self._learner.group
        self._readback = AsyncReadback(GPU_LAG if self._group.device.type == "cuda" else 0)
        self._signalled = False
        self._stopping = False  # in every process, from the same step on
        self._timed_from = (time.perf_counter(), self._state.step)

    def run(self) -> None:
        """Trains to the end. On Ctrl-C or SIGTERM it finishes the step in hand, saves and raises KeyboardInterrupt."""
        state, schedule, group = self._state, self._schedule, self._group
        self._begin()
        with (
            on_stop_signal(self._note_signal),
            self._batches() as batches,
            self._display.bar(state.step) as update,
        ):
            self._timed_from = (time.perf_counter(), state.step)
            while state.step < schedule.steps:
                figures = self._learner.step(batches, state.step, self._learning_rate(state.step))
                state.step += 1
                stop = figures.new_full((1,), self._signalled)
                self._readback.put(group.all_reduce_mean(torch.cat([figures, stop])))
                ends_epoch = state.step % schedule.steps_per_epoch == 0
                self._take_figures(everything=False)
                # Only here does the host wait for the device, and every process does so at the same step.
                if ends_epoch or self._stopping or state.step % _STEPS_BETWEEN_PAUSES == 0:
                    self._pause(ends_epoch)
                self._show(update)

    def _note_signal(self, number: int) -> None:
        # Only a second Ctrl-C ends the run at once. Supervisors repeat other signals, and torchrun this one too.
        if self._signalled and number == signal.SIGINT and self._group.world_size == 1:
            raise KeyboardInterrupt
        self._signalled = True

    def _begin(self) -> None:
        if self._baseline is not None:
            self._recorder.add_baseline(self._baseline)
        if self._state.step == 0:
            self._recorder.save_last()

    def _learning_rate(self, step: int) -> float:
        return self._state.rates.peak_lr * self._schedule.share_of_peak_lr(step)

    def _take_figures(self, everything: bool) -> None:
        for *losses, gradient_norm, stop in self._readback.take(everything):
            self._state.count(losses, gradient_norm)
            self._stopping |= stop > 0
            is_over = self._state.step == self._schedule.steps
            if self._state.failed_steps >= (2 if is_over else MAX_FAILED_STEPS):
                raise self._diverged(losses)

    def _diverged(self, losses: list[float]) -> InputError:
        parts = [part for part, loss in zip(LOSS_PARTS, losses, strict=True) if not math.isfinite(loss)]
        what = f"the loss ({', '.join(parts)})" if parts else "the gradient"
        lr = self._learning_rate(self._state.step - 1)
        advice = "a lower lr" + (" or precision float32" if self._learner.dtype == torch.float16 else "")
        return InputError(
            f"{what} was not finite for {self._state.failed_steps} steps in a row, up to step {self._state.step} at "
            f"learning rate {lr:.3g}; try {advice}. The last good checkpoint is {self._recorder.folder.last}"
        )

    def _close_epoch(self) -> None:
        state, steps = self._state, self._schedule.steps_per_epoch
        epoch = state.step // steps
        row = {"epoch": epoch, **state.mean_losses(), "lr": self._learning_rate(state.step - 1)}
        row |= {"skipped_steps": steps - state.good_steps, "images_per_second": self._speed()}
        if epoch == self._settings.epochs or (epoch % self._settings.val_every == 0 and not state.failed_steps):
            self._group.broadcast(self._learner.average.buffers())
            # A CPU scores in training's quicker precision, unless rounding could pass for beating the start.
            is_quick = self._group.device.type == "cpu" and not state.start
            row |= self._validator.score(self._learner.average, self._learner.dtype if is_quick else None)
        state.begin_epoch()
        self._recorder.add_epoch(row, steps)
        self._timed_from = (time.perf_counter(), state.step)

    def _pause(self, ends_epoch: bool) -> None:
        self._take_figures(everything=True)
        if ends_epoch:
            self._close_epoch()
        if self._state.step == self._schedule.steps:
            return
        if not self._state.failed_steps and (self._stopping or self._recorder.saver.is_last_due(ends_epoch)):
            self._recorder.save_last()
        if self._stopping:
            self._recorder.saver.wait()
            self._display.say(f"Stopped; --resume continues from {self._recorder.folder.last}")
            self._group.barrier()  # torchrun ends every process once one has left, also rank 0 while it still saves
            raise KeyboardInterrupt

    def _speed(self) -> float:
        since, first_step = self._timed_from
        return (self._state.step - first_step) * self._schedule.photos_per_step / (time.perf_counter() - since)

    def _show(self, update: UpdateBar) -> None:
        step, schedule = self._state.step, self._schedule
        if losses := "  ".join(f"{part} {loss:.2f}" for part, loss in self._state.mean_losses().items()):
            losses += f"  {self._speed():.0f} images/s"
        epoch = min(step // schedule.steps_per_epoch + 1, self._settings.epochs)
        update(f"epoch {epoch}/{self._settings.epochs}", step, schedule.steps, losses)

    @contextmanager
    def _batches(self) -> Iterator[Iterator[Batch]]:
        model, group = self._learner.model, self._group
        threads = self._settings.workers or max(1, min(MAX_WORKERS, usable_cores() // group.world_size))
        room, stretch = self._settings.cache_bytes - self._validator.cache_bytes, model.resize == "stretch"
        with (
            closing(Loader(self._data.train, model.input_size, group.device, threads, room, stretch)) as loader,
            closing(loader.batches(self._schedule.orders(self._state.step, group))) as batches,
        ):
            first = next(batches)
            if not self._recorder.folder.batch.exists():
                self._recorder.draw_batch(first)
            yield chain([first], batches)
