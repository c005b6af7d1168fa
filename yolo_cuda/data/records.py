"""What a format's reader hands over: photos with their labels as written, and the faults that it met."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from yolo_cuda.utils.errors import InputError

MAX_CLASSES = 10_000
MAX_NAME_LENGTH = 256
_NAMED_FILES = 10  # in one message

# A "crowd" is COCO's region of many objects, a "difficult" object is VOC's. Neither counts as a miss in evaluation.
BOX = np.dtype(
    [("xyxy", "f8", 4), ("label", "i4"), ("place", "i4"), ("area", "f8"), ("crowd", "?"), ("difficult", "?")]
)
_NO_BOXES = np.empty(0, BOX)


class Box(NamedTuple):
    """One row of a `BOX` array. `place` is its line, or its position in a JSON file's list."""

    xyxy: tuple[float, float, float, float]
    label: int
    place: int
    area: float = math.nan  # where the file states one
    crowd: bool = False
    difficult: bool = False


class Problem(NamedTuple):
    """An error stops training. A warning says what was done about something doubtful."""

    message: str
    is_error: bool = True


@dataclass(slots=True)
class Record:
    """One photo and its boxes, not yet compared with each other."""

    photo: Path
    source: Path  # the file that holds the labels
    boxes: np.ndarray = field(default_factory=lambda: _NO_BOXES)
    errors: list[str] = field(default_factory=list)
    warnings: tuple[str, ...] = ()
    is_background: bool = False  # no file holds labels for it
    normalized: bool = False
    stated_size: tuple[float, float] | None = None  # (width, height)
    image_id: int | str | None = None
    line: int | None = None  # where `source` names the photo
    place_format: str = "line {}"

    @classmethod
    def background(cls, photo: Path) -> Self:
        return cls(photo, photo, is_background=True)

    def where(self, place: int) -> str:
        return f"{self.source}, {self.place_format.format(place)}"

    def blame(self, photo_error: Exception) -> str:
        """Adds where the photo is named, if one file names many."""
        if self.line is not None:
            return f"{self.source}, line {self.line}: {photo_error}"
        return (
            str(photo_error)
            if self.image_id is None
            else f"{self.source}, image {quoted(self.image_id)}: {photo_error}"
        )

    @contextmanager
    def noting_errors(self, place: int | None = None) -> Iterator[None]:
        """Keeps an error for later, so that one pass finds them all."""
        try:
            yield
        except (InputError, OSError) as error:
            self.errors.append(str(error) if place is None else f"{self.where(place)}: {error}")


def have_boxes(records: Iterable[Record]) -> bool:
    return any(len(record.boxes) for record in records)


def warning(message: str) -> Problem:
    return Problem(message, is_error=False)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(files: Sequence[object]) -> str:
    """The first few of many files, for a message."""
    more = len(files) - _NAMED_FILES
    return ", ".join(map(str, files[:_NAMED_FILES])) + (f" and {more:,} more" if more > 0 else "")


def quoted(value: Any) -> str:
    """A value for a message: short, on one line, and without walking into a container."""
    if isinstance(value, list | dict):
        return "a list" if isinstance(value, list) else "a mapping"
    text = repr(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else text[:57] + "..."


def to_number(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        has_comma = isinstance(value, str) and "," in value
        raise InputError(f"{quoted(value)} is not a number" + "; decimals take a point" * has_comma) from None
    if not abs(number) < 1e15:
        raise InputError(f"{quoted(value)} is not a usable number")
    return number


def to_label(value: Any, names: list[str] | None) -> int:
    number = to_number(value)
    if number < 0 or not number.is_integer():
        raise InputError(f"class {quoted(value)} is not a whole number from 0 up")
    if names is not None and number >= len(names):
        raise InputError(f"class {number:.0f} has no name; the dataset's classes are 0 to {len(names) - 1}")
    if number >= MAX_CLASSES:
        raise InputError(f"class {number:.0f} is above the limit of {MAX_CLASSES:,} classes")
    return int(number)


def checked_names(names: list[str], source: Path) -> list[str]:
    if not 1 <= len(names) <= MAX_CLASSES:
        raise InputError(f"{source}: {len(names):,} classes; a dataset has from 1 to {MAX_CLASSES:,}")
    for label, name in enumerate(names):
        if not isinstance(name, str) or not 0 < len(name.strip()) <= MAX_NAME_LENGTH:
            limit = f"text of 1 to {MAX_NAME_LENGTH} characters"
            raise InputError(f"{source}: the name of class {label} must be {limit}, got {quoted(name)}")
    return [name.strip() for name in names]


def to_size(width: Any, height: Any) -> tuple[float, float] | None:
    """The photo's size as a label file states it. Tools write 0 or nothing where they do not know it."""
    size = to_number(width or 0), to_number(height or 0)
    return size if min(size) > 0 else None


def to_name(value: Any) -> str:
    """A class name that stands beside a box."""
    if not isinstance(value, str) or not 0 < len(value.strip()) <= MAX_NAME_LENGTH:
        raise InputError(f"the object needs a name of 1 to {MAX_NAME_LENGTH} characters")
    return value.strip()
