"""Puts photos into a dataset's folder."""

import re
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from yolo_cuda.media.photos import is_photo, read_photo, write_photo
from yolo_cuda.utils.files import claim_free_name

# What a list of file names cannot hold, or a reader would take for a comment, a hidden file or the class names.
_UNSAFE = re.compile(r"""[\x00-\x1f\x7f\\/\ud800-\udfff]|^[\s#."']|[\s"']$|(?<=classes)$""", re.I)


def add_photo(photo: Path | np.ndarray, name: str, folder: Path) -> Path:
    """Writes a photo under its name, or with a number if that is taken.

    Args:
        photo: A file, whose bytes are copied so that it is known again, or RGB pixels.
        name: The wanted file name.
        folder: The folder of the photos.

    Returns:
        The photo's new path.
    """
    stem, suffix = _stem_and_suffix(name)
    path = Path(f"{claim_free_name(folder / stem, suffix)}{suffix}")
    _write(photo, path)
    return path


@contextmanager
def adding_photo(
    photo: Path | np.ndarray, name: str, folder: Path, labels: Path, ending: str
) -> Iterator[tuple[Path, Path]]:
    """As `add_photo`, for a photo with a label file of the same stem, which the block writes.

    If either fails both are removed, since an empty label file would say that the photo shows nothing.

    Args:
        photo: As for `add_photo`.
        name: As for `add_photo`.
        folder: As for `add_photo`.
        labels: The folder of the label files.
        ending: The label file's.

    Yields:
        The photo's new path and the label file's.
    """
    stem, suffix = _stem_and_suffix(name)
    with ExitStack() as undo:
        label = Path(f"{claim_free_name(labels / stem, ending)}{ending}")
        undo.callback(label.unlink)
        path = folder / (label.stem + suffix)
        folder.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        undo.callback(path.unlink)
        _write(photo, path)
        yield path, label
        undo.pop_all()


def _stem_and_suffix(name: str) -> tuple[str, str]:
    """A photo without a known ending becomes a PNG."""
    path = Path(name if is_photo(Path(name)) else f"{name}.png")
    return _UNSAFE.sub("_", path.stem), path.suffix


def _write(photo: Path | np.ndarray, path: Path) -> None:
    if isinstance(photo, Path) and is_photo(photo):
        shutil.copyfile(photo, path)
    else:
        write_photo(path, read_photo(photo) if isinstance(photo, Path) else photo)
