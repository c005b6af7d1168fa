"""Class names that a user gives in place of a model's own."""

import os
from collections.abc import Mapping, Sequence

from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights.sidecars import read_names_for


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
