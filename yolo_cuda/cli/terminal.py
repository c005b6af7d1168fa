"""Printing that leaves the user's text as text."""

import sys

from yolo_cuda.utils.text import plain


def print_error(error: Exception) -> None:
    message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
    print(f"error: {plain(message)}", file=sys.stderr)
