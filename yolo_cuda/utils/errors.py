"""Faults in what the user supplied, and how they are passed on."""

import warnings
from collections.abc import Callable

# Gets the error of one file, so that the others can go on.
OnError = Callable[[Exception], None]


class InputError(ValueError):
    """A file or setting cannot be used. The message is one line that names it and the cause."""


class SkippedWarning(UserWarning):
    """Something that may hold pictures or sound was passed over. The message is one line that names it."""


def raise_error(error: Exception) -> None:
    """The `OnError` that stops at the first fault."""
    raise error


def warn_skipped(message: str) -> None:
    """Issues a `SkippedWarning`."""
    warnings.warn(message, SkippedWarning, stacklevel=2)
