"""Finding a dataset's files, wherever the tool that wrote it believed them to be."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

from yolo_cuda.data.identity import normalized

T = TypeVar("T")

_PROBES = 32


class Folders:
    """Looks files up by stem, whatever the case of their ending. Each folder is listed and resolved once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}
        self._real: dict[str, str] = {}

    def place(self, path: Path) -> str:
        """The same for all the ways to a file's folder. Links to one file stay apart, as each has its own labels."""
        folder, _, name = str(path).rpartition(os.sep)
        if folder not in self._real:
            self._real[folder] = os.path.realpath(path.parent) if is_folder(path.parent) else folder
        return f"{self._real[folder]}{os.sep}{name}"

    def find(self, folder: Path, stem: str, suffixes: Collection[str]) -> list[Path]:
        names = self._listing(folder).get(normalized(stem), ())
        return [folder / name for name in names if suffix_of(name) in suffixes]

    def as_on_disk(self, path: Path) -> Path | None:
        found = self.find(path.parent, path.stem, (suffix_of(path.name),))
        return path if path in found else next(iter(found), None)

    def locate(self, entries: Sequence[str], bases: Sequence[Path]) -> list[Path]:
        """The files that `entries` name. They may be relative to any of `bases`, or begin with folders that are gone.

        One rule serves a whole list. Trying each entry on its own could answer a missing photo with its namesake.
        """
        paths = [as_path(entry) for entry in entries]
        probes = spread(paths, _PROBES)
        depth = min(max((len(path.parts) for path in probes), default=1), _PROBES)
        rules = [(base, dropped) for dropped in range(depth) for base in bases]

        def apply(rule: tuple[Path, int], path: Path) -> Path:
            return rule[0].joinpath(*path.parts[rule[1] :])

        best = max(rules, key=lambda rule: sum(self.as_on_disk(apply(rule, path)) is not None for path in probes))
        return [self.as_on_disk(place) or place for place in (apply(best, path) for path in paths)]

    def _listing(self, folder: Path) -> dict[str, list[str]]:
        if (by_stem := self._listings.get(folder)) is None:
            by_stem = self._listings[folder] = {}
            for name in sorted(os.listdir(folder)) if is_folder(folder) else ():  # noqa: PTH208  Paths are slow
                by_stem.setdefault(normalized(name.rpartition(".")[0] or name), []).append(name)
        return by_stem


def suffix_of(name: str) -> str:
    stem, dot, suffix = name.rpartition(".")
    return dot + suffix.lower() if stem else ""


def spread(items: Sequence[T], count: int) -> Sequence[T]:
    """At least `count` items from all over a sequence, if it has that many, and fewer than twice as many."""
    return items[:: max(1, len(items) // count)]


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises on a name that is too long


def as_path(text: str) -> Path:
    """A path as a file states it, perhaps in quotes or with Windows' separators."""
    return Path(text.strip().strip("\"'").replace("\\", "/"))
