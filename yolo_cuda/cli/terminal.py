"""Printing that leaves the user's text as text."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from yolo_cuda.utils.errors import SkippedWarning
from yolo_cuda.utils.text import plain


def print_error(error: Exception) -> None:
    """Prints one line on stderr."""
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"error: {plain(message)}", file=sys.stderr)


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Prints each warning as one line on stderr. Pillow's are dropped: we name a bad photo ourselves."""
    with warnings.catch_warnings():
        warnings.simplefilter("always", SkippedWarning)
        warnings.filterwarnings("ignore", module=r"PIL\.")
        warnings.showwarning = lambda message, *_, **__: print(f"warning: {plain(message)}", file=sys.stderr)
        yield
