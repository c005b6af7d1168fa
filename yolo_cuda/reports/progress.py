"""Progress bars and remarks on stderr, for work that takes a while. The user's text is never read as markup."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from yolo_cuda.data.dataset import Dataset
from yolo_cuda.utils.text import plain

_SHOWN_WARNINGS = 10


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet, markup=False, emoji=False, highlight=False)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(20),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            speed_estimate_period=600,  # long enough to take in validation
            redirect_stdout=False,
            disable=quiet or not (self._console.is_terminal or self._console.is_jupyter),
        )

    def say(self, text: str) -> None:
        self._console.print(plain(text), soft_wrap=True)

    @contextmanager
    def bar(self, done: int = 0) -> Iterator[Callable[..., None]]:
        """Yields a function of a title, the amount done, the total and, if wanted, a note. Bars may nest."""
        task = self._progress.add_task("", total=None, completed=done, visible=False, note="")

        def update(title: str, done: int, total: int, note: str = "") -> None:
            self._progress.update(task, description=title, completed=done, total=total, visible=True, note=note)

        self._progress.start()
        try:
            yield update
        finally:
            self._progress.remove_task(task)
            if not self._progress.tasks and not self._progress.disable:
                self._progress.stop()

    @contextmanager
    def checking(self) -> Iterator[Callable[[str, int, int], None]]:
        """The bar that a `Dataset` advances."""
        with self.bar() as update:
            yield lambda split, done, total: update("checking photos", done, total)

    def settle_problems(self, dataset: Dataset, skip_broken: bool) -> None:
        """Raises the dataset's errors or, with `skip_broken`, names every one. Then shows the first warnings."""
        if not skip_broken:
            dataset.raise_errors()
        for message in dataset.messages(errors=True):
            self.say(f"left out: {message}")
        warnings = dataset.messages(errors=False)
        for message in warnings[:_SHOWN_WARNINGS]:
            self.say(f"warning: {message}")
        if len(warnings) > _SHOWN_WARNINGS:
            self.say(f"warning: and {len(warnings) - _SHOWN_WARNINGS:,} more; `yolo-cuda check` lists them all")
