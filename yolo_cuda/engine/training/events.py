"""A run's figures for TensorBoard."""

import os
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from yolo_cuda.engine.training.state import LOSS_PARTS, VALIDATION_FIGURES

_TAGS = {part: f"loss/{part}" for part in LOSS_PARTS} | {key: f"val/{key}" for key in VALIDATION_FIGURES}


class EventLog:
    """Unlike `SummaryWriter`, whose thread dies with its file, this writes a deleted log anew."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"

    def update(self, history: list[dict[str, float]]) -> None:
        """Adds the last epoch, or all of them to a new file."""
        self._path.parent.mkdir(exist_ok=True)
        with self._path.open("ab") as file:
            events, rows = [], history[-1:]
            if not file.tell():
                # A start hides what earlier files hold, such as epochs that a killed run logged but had not saved.
                start = SessionLog(status=SessionLog.START)
                events, rows = [_event(file_version="brain.Event:2"), _event(step=0, session_log=start)], history
            for event in [*events, *map(_scalars, rows)]:
                RecordWriter(file).write(event)


def _scalars(row: dict[str, float]) -> bytes:
    values = [Summary.Value(tag=_TAGS.get(key, f"run/{key}"), simple_value=row[key]) for key in row if key != "epoch"]
    return _event(step=int(row["epoch"]), summary=Summary(value=values))


def _event(**content: Any) -> bytes:
    return Event(wall_time=time.time(), **content).SerializeToString()
