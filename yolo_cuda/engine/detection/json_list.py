"""Writes results as one JSON list while they come."""

import json
import mmap
import sys
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from yolo_cuda.engine.detection.result import Result
from yolo_cuda.utils.errors import InputError, OnError, raise_error
from yolo_cuda.utils.files import claim_free_name, is_same_file, replacing, write_error


def is_stdout(path: Path) -> bool:
    """Whether this is `-`, or another name for where stdout goes."""
    return str(path) == "-" or is_same_file(path, "/dev/stdout")


class JsonList:
    """A context that writes one detection to a line. However it is left, what was added becomes a valid list.

    An earlier file stays if an exception comes before the first result. So it does if the disk fills up, and the
    records that fitted then get the next free name.

    Args:
        path: A file, a link to one, a pipe, or `-` for stdout.
        on_error: Gets the error if the writing fails, after which nothing more is written.
    """

    def __init__(self, path: Path, on_error: OnError = raise_error) -> None:
        self._path, self._on_error = path, on_error
        self._has_results = self._has_records = self._has_failed = False
        self._written_to = path

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if is_stdout(self._path):
                self._file = sys.stdout
            else:  # appending, since a descriptor such as /dev/fd/3 may lead to a file that holds something
                self._written_to = stack.enter_context(replacing(self._path))
                self._file = stack.enter_context(self._written_to.open("a"))
            self._stack = stack.pop_all()
        return self

    def add(self, result: Result) -> None:
        """Writes the result's records at once, for whoever reads the other end of a pipe."""
        self._has_results = True
        if records := result.to_records():
            self._write((",\n" if self._has_records else "[\n") + ",\n".join(map(json.dumps, records)))
            self._has_records = True

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not self._has_results:
            self._discard(error)
        else:
            self._write("\n]\n" if self._has_records else "[\n]\n", is_last=True)

    def _write(self, text: str, is_last: bool = False) -> None:
        if self._has_failed:
            return
        try:
            self._file.write(text)
            self._file.flush()
            if is_last:
                self._stack.close()
        except OSError as error:
            self._has_failed = True
            kept = self._keep_whole_records() if self._written_to != self._path else None
            self._discard(error)
            failure = write_error(self._path, error)
            self._on_error(InputError(f"{failure}; the records until then are in {kept}") if kept else failure)

    def _keep_whole_records(self) -> Path | None:
        """Ends the list in place of its last separator, which takes no further room on the disk."""
        with suppress(OSError):
            self._file.close()
        with suppress(OSError, ValueError), self._written_to.open("r+b") as file:  # an empty file cannot be mapped
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if (end := content.rfind(b",\n")) < 0:
                    return None
            file.seek(end)
            file.write(b"]\n")
            file.truncate()
            stem = claim_free_name(self._written_to.with_name(self._path.stem), self._path.suffix)
            return self._written_to.replace(f"{stem}{self._path.suffix}")
        return None

    def _discard(self, cause: BaseException) -> None:
        with suppress(OSError):  # closing tries once more to write what did not fit
            self._stack.__exit__(type(cause), cause, None)
