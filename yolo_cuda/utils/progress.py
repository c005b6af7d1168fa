"""Progress bars and remarks on stderr, for work that takes a while. The user's text is never read as markup."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from yolo_cuda.utils.text import plain


class UpdateBar(Protocol):
    def __call__(self, title: str, done: int, total: int | None, note: str = "") -> None:
        """`total` is None where it is not known."""


class ProgressDisplay:
    """Bars show only on a terminal or in a notebook, and vanish when done. With `quiet`, nothing shows."""

    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, soft_wrap=True, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,  # long enough to take in a training run's validation
            # Printed lines pass above the bar if they go to the terminal too, not if they are piped elsewhere.
            redirect_stdout=sys.stdout is not None and sys.stdout.isatty(),
            disable=quiet or not (self._console.is_terminal or self._console.is_jupyter),
        )

    def say(self, text: str) -> None:
        self._console.print(plain(text))

    @contextmanager
    def bar(self, done: int = 0) -> Iterator[UpdateBar]:
        """A bar that shows from its first update. `done` is the work of an earlier run. Bars may nest."""
        task = self._progress.add_task("", total=None, completed=done, visible=False, note="")

        def update(title: str, done: int, total: int | None, note: str = "") -> None:
            self._progress.update(task, description=title, completed=done, total=total, visible=True, note=note)

        self._progress.start()
        try:
            yield update
        finally:
            self._progress.remove_task(task)
            if not self._progress.tasks and not self._progress.disable:
                self._progress.stop()
