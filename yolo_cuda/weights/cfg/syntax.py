"""The syntax of Darknet's cfg files: sections of `key=value` lines."""

import math
import re
from collections.abc import Collection
from dataclasses import dataclass, field

from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.text import plain

# Darknet starts a comment only at the start of a line, but its number parser also stops at one that follows a value.
_COMMENT = re.compile(r"[#;].*")


@dataclass
class Section:
    """Remembers which keys were read, so that none is ignored by accident."""

    origin: str
    name: str
    line: int
    entries: dict[str, list[tuple[int, str]]] = field(default_factory=dict)
    used: set[str] = field(default_factory=set)

    def error(self, cause: str, key: str = "") -> InputError:
        if key not in self.entries:
            return InputError(f"{self.origin}, line {self.line}: [{shorten(self.name)}] {cause}")
        line, value = self.entries[key][0]
        return InputError(f"{self.origin}, line {line}: {shorten(f'{key}={value}')} in [{self.name}] {cause}")

    def text(self, key: str, default: str | None = None) -> str:
        self.used.add(key)
        if key not in self.entries:
            if default is None:
                raise self.error(f"needs {key}=")
            return default
        (_, value), *repeats = self.entries[key]
        for line, other in repeats:
            if other != value:
                raise self.error(f"is set again to another value on line {line}", key)
        return value

    def choice(self, key: str, choices: Collection[str], default: str) -> str:
        if (value := self.text(key, default)) not in choices:
            raise self.error(f"is not supported; the choices are {', '.join(choices)}", key)
        return value

    def numbers(self, key: str, default: str | None = None) -> list[float]:
        items = self.text(key, default).rstrip(",").split(",")
        try:
            values = [float(item) for item in items]
        except ValueError:
            raise self.error("must hold numbers, separated by commas", key) from None
        if not all(map(math.isfinite, values)):
            raise self.error("must be finite", key)
        return values

    def integers(self, key: str, default: str | None = None) -> list[int]:
        values = self.numbers(key, default)
        if not all(value.is_integer() for value in values):
            raise self.error("must hold whole numbers", key)
        return [int(value) for value in values]

    def number(self, key: str, default: float | None, low: float, high: float) -> float:
        values = self.numbers(key, None if default is None else str(default))
        if len(values) != 1 or not low <= values[0] <= high:
            raise self.error(f"must be one number from {low} to {high}", key)
        return values[0]

    def integer(self, key: str, default: int | None, low: int, high: int) -> int:
        if not (value := self.number(key, default, low, high)).is_integer():
            raise self.error("must be a whole number", key)
        return int(value)


def shorten(text: str) -> str:
    """A piece of the file, made fit for a one-line message."""
    return plain(text if len(text) <= 40 else text[:37] + "...")


def split_sections(text: str, origin: str) -> list[Section]:
    sections: list[Section] = []
    for number, raw in enumerate(text.split("\n"), 1):
        line = "".join(_COMMENT.sub("", raw).split())  # Darknet drops all white space, also inside values
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(Section(origin, line[1:-1], number))
        elif key and equals and sections:
            sections[-1].entries.setdefault(key, []).append((number, value))
        elif line:
            expected = "key=value or [section]" if sections else "[net]"
            raise InputError(f"{origin}, line {number}: expected {expected}, found '{shorten(raw.strip())}'")
    return sections
