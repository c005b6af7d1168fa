"""Reading small text files, claiming free names and replacing files safely."""

import os
import secrets
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from yolo_cuda.utils.errors import InputError

PathLike = str | os.PathLike[str]

_DESCRIPTOR_FOLDERS = (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd"))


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


def claim_free_name(stem: Path, *endings: str) -> Path:
    """Takes the first of `stem`, `stem-2`, `stem-3`, ... that is free with all the endings.

    A name is taken by creating an empty file or folder, which only one of several processes can do.

    Args:
        stem: The wanted path without an ending. Its folder is created if need be.
        endings: Such as `".jpg"` for a file, or `"/"` for a folder that is named as the stem itself.

    Returns:
        The stem that was taken.
    """
    stem.parent.mkdir(parents=True, exist_ok=True)
    candidates = chain([stem], (stem.with_name(f"{stem.name}-{number}") for number in count(2)))
    return next(candidate for candidate in candidates if _create_all(candidate, endings))


def _create_all(stem: Path, endings: Iterable[str]) -> bool:
    with suppress(FileExistsError), ExitStack() as undo:
        for ending in endings:
            path = Path(f"{stem}{ending}")
            create, remove = (path.mkdir, path.rmdir) if ending == "/" else (path.touch, path.unlink)
            create(exist_ok=False)
            undo.callback(remove)
        undo.pop_all()
        return True
    return False


@contextmanager
def output_folder(chosen: PathLike | None, default: Path) -> Iterator[Path]:
    """Yields the folder that a command writes to.

    Args:
        chosen: The user's choice, which is yielded as it is.
        default: Without a choice, this or the next free name is claimed, and given back if it is left empty.
    """
    if chosen is not None:
        yield Path(chosen)
        return
    folder = claim_free_name(default, "/")
    try:
        yield folder
    finally:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a name to write to. The file takes the place of `path` only once it is whole and on the disk.

    A link stays, and the file that it points to is replaced. A pipe or a device is written to directly.
    """
    path = Path(path)
    if is_stream(path):
        yield path
        return
    target = Path(os.path.realpath(path)) if path.is_symlink() else path
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        with suppress(OSError):  # there may be no earlier file, or no permissions on this file system
            shutil.copymode(target, partial)
        partial.replace(target)
    except OSError as error:
        if error.errno and error.filename == str(partial):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
    finally:
        with suppress(OSError):
            partial.unlink()


def is_stream(path: Path) -> bool:
    """Whether this is a pipe, a device or a descriptor such as /dev/stdout, which others may hold open."""
    return path.exists() and not path.is_dir() and (not path.is_file() or path.parent in _DESCRIPTOR_FOLDERS)


def write_error(path: PathLike, error: Exception) -> InputError:
    """Names the file that could not be written, which the error of a full disk does not."""
    return InputError(f"{path}: cannot be written ({getattr(error, 'strerror', None) or error})")
