"""Reading small text files and replacing files safely."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path

from yolo_cuda.utils.errors import InputError

PathLike = str | os.PathLike[str]


def require_file(path: PathLike) -> Path:
    """Refuses folders, and pipes and devices, which could block or never end."""
    path = Path(path)
    if not path.is_file():
        raise InputError(f"{path}: {'not a regular file' if path.exists() else 'no such file'}")
    return path


def read_text(path: PathLike, max_bytes: int) -> str:
    """The content of a UTF-8 file, without a byte-order mark and with every line ending as a line feed."""
    path = require_file(path)
    if (size := path.stat().st_size) > max_bytes:
        raise InputError(f"{path}: {size:,} bytes is above the limit of {max_bytes:,} for this kind of file")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None


def is_same_file(first: PathLike, second: PathLike) -> bool:
    return Path(first).exists() and Path(second).exists() and Path(first).samefile(second)


def refuse_overwriting(output: Path, inputs: Iterable[PathLike | None]) -> None:
    if output.is_dir():
        raise InputError(f"{output}: this is a folder; name a file to write")
    if output.exists() and any(is_same_file(output, path) for path in inputs if path):
        raise InputError(f"{output}: this is one of the inputs; name another file to write")


def unused_folder(base: Path) -> Path:
    """The first of `base`, `base-2`, `base-3`, ... that does not exist."""
    numbered = (base.with_name(f"{base.name}-{number}") for number in count(2))
    return next(path for path in chain([base], numbered) if not os.path.lexists(path))


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a name to write to. The file takes the place of `path` only once it is whole and on the disk."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
