"""What `detect` prints: each photo's detections, a line for each video, the faults, and a progress bar."""

import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self

from yolo_cuda.cli.terminal import print_error
from yolo_cuda.engine.detection.result import Result
from yolo_cuda.media.frames import stated_length
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.progress import ProgressDisplay
from yolo_cuda.utils.text import plain


class Report:
    """A context that shows results as they come.

    Args:
        inputs: The files and cameras of the run, in order.
        missing: The number of further sources, which have been named as missing already.
        to_stderr: Whether stdout is taken by the JSON.
    """

    def __init__(self, inputs: Sequence[Path | int], missing: int, to_stderr: bool) -> None:
        self._inputs, self._missing, self._to_stderr = inputs, missing, to_stderr
        self._read_errors = self._photos = self._objects = self._frames = 0
        self.write_errors: list[Exception] = []
        self._last: Result | None = None
        self._most_at_once: Counter[str] = Counter()
        self._bar = ExitStack()

    @property
    def images(self) -> int:
        return self._photos + self._frames

    def __enter__(self) -> Self:
        # The bar would cut into the JSON's lines. Without a terminal, no video is opened for its length.
        is_shown = sys.stderr.isatty() and not (self._to_stderr and sys.stdout.isatty())
        has_end = is_shown and all(isinstance(item, Path) for item in self._inputs)
        self._total = sum(stated_length(item) for item in self._inputs if isinstance(item, Path)) if has_end else None
        self._update_bar = self._bar.enter_context(ProgressDisplay(quiet=not is_shown).bar())
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
        self._end_video()

    def add(self, result: Result) -> None:
        """Prints a photo's detections, or counts a frame's."""
        if not result.frame:
            self._end_video()
        self._last = result
        if result.frame is None:
            self._photos, self._objects = self._photos + 1, self._objects + len(result)
            self.say("\n".join([f"{plain(result.source_name)}: {_counted(len(result), 'object')}", *_rows(result)]))
        else:
            self._frames += 1
            self._most_at_once |= Counter(result.names[label] for label in result.labels.tolist())
        done = self.images + self._read_errors
        self._update_bar("detecting", done, self._total and max(done, self._total))

    def not_read(self, error: Exception) -> None:
        """Names an input that failed."""
        self._read_errors += 1
        print_error(error)

    def not_written(self, error: Exception) -> None:
        """Names an output that failed. Any thread may call this."""
        self.write_errors.append(error)
        print_error(error)

    def say(self, text: str) -> None:
        """Prints lines that are not about a fault."""
        print(text, file=sys.stderr if self._to_stderr else sys.stdout)

    def summary(self) -> str:
        """Objects are added up over photos only: a video shows the same ones in frame after frame."""
        parts = []
        if self._photos or not self._frames:
            parts.append(f"{_counted(self._objects, 'object')} in {_counted(self._photos, 'image')}")
        if self._frames:
            parts.append(_counted(self._frames, "frame"))
        return f"{', '.join(parts)}, {time.perf_counter() - self._start:.2f} s"

    def raise_failures(self) -> None:
        """Ends the command with status 1 if any input or output failed."""
        faults = []
        if unread := self._missing + self._read_errors:
            faults.append(f"{unread} of {self._missing + len(self._inputs)} inputs could not be read")
        if self.write_errors:
            faults.append(f"{_counted(len(self.write_errors), 'output')} could not be written")
        if faults:
            raise InputError(", and ".join(faults))

    def has_reached_last_camera(self) -> bool:
        """Whether all that is left is a camera, which has no other end than being stopped."""
        return isinstance(camera := self._inputs[-1], int) and self._last is not None and self._last.source == camera

    def _end_video(self) -> None:
        if self._last is None or self._last.frame is None:
            return
        last, frames = self._last, self._last.frame + 1
        length = _counted(frames, "page" if last.time is None else "frame")
        if last.time is not None:
            length += f" over {last.time + (last.duration or 0):.1f} s"
        most = ", ".join(f"{count} {plain(name)}" for name, count in self._most_at_once.most_common())
        self.say(f"{plain(last.source_name)}: {length}, with {f'at most {most} at once' if most else 'no objects'}")
        self._most_at_once.clear()


def _rows(result: Result) -> list[str]:
    return [
        f"  {plain(record['name']):<16} {record['score']:.2f} {' '.join(f'{side:5.0f}' for side in record['xyxy'])}"
        for record in result.to_records()
    ]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
