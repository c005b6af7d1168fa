"""Puts photos into a dataset's folder."""

import re
import shutil
from pathlib import Path

import numpy as np

from yolo_cuda.media.photos import is_photo, read_photo, write_photo
from yolo_cuda.utils.files import claim_free_name

# What a list of file names cannot hold, or a reader would take for a comment, a hidden file or the class names.
_UNSAFE = re.compile(r"""[\x00-\x1f\x7f\\/\ud800-\udfff]|^[\s#."']|[\s"']$|(?<=classes)$""", re.I)


def add_photo(photo: Path | np.ndarray, name: str, folder: Path, labels: Path | None = None, ending: str = "") -> Path:
    """Writes a photo under a name that is free, which is its own if possible.

    Args:
        photo: A file, whose bytes are copied so that it is known again, or RGB pixels.
        name: The wanted file name.
        folder: The folder of the photos.
        labels: The folder of the label files, if each photo has one. An empty one is created with the photo's stem.
        ending: The label file's.

    Returns:
        The photo's new path.
    """
    wanted = Path(name)
    if not is_photo(wanted):
        wanted, photo = Path(f"{name}.png"), read_photo(photo) if isinstance(photo, Path) else photo
    stem = _UNSAFE.sub("_", wanted.stem)
    free = claim_free_name(labels / stem, ending) if labels else claim_free_name(folder / stem, wanted.suffix)
    path = folder / (free.name + wanted.suffix)
    folder.mkdir(parents=True, exist_ok=True)
    if isinstance(photo, Path):
        shutil.copyfile(photo, path)
    else:
        write_photo(path, photo)
    return path
