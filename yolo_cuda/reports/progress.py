"""What a job shows while it reads a dataset."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from yolo_cuda.data.dataset import Dataset
from yolo_cuda.utils.progress import ProgressDisplay

_SHOWN_WARNINGS = 10


class Display(ProgressDisplay):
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
