"""A model's class names, from a list or a file."""

import os
from collections.abc import Mapping, Sequence

from yolo_cuda.common.class_names import read_names
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike


def read_names_for(path: PathLike, num_classes: int) -> list[str]:
    """A names file. Blank lines that only space it out are dropped, unless the class count shows that they count."""
    names = read_names(path)
    return names if len(names) == num_classes else read_names(path, skip_spacing=True)


def given_names(names: PathLike | Sequence[str], num_classes: int) -> list[str]:
    """One name for each class, from a list or from a file with one on each line."""
    if isinstance(names, str | os.PathLike):
        where, listed = f"{names}: ", read_names_for(names, num_classes)
    else:
        where, listed = "there are ", list(names)
    if isinstance(names, Mapping) or not all(isinstance(name, str) for name in listed):
        raise InputError("names must be a list of strings, or a file")
    if len(listed) != num_classes:
        raise InputError(f"{where}{len(listed)} names, but the model has {num_classes} classes")
    return listed
