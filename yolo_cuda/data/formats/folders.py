"""Finding a dataset's files, wherever the tool that wrote it believed them to be."""

import os
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from yolo_cuda.data.records import checked_names
from yolo_cuda.media.images import is_photo
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import read_text, require_file

MAX_SETTINGS_BYTES = 1 << 20  # data.yaml, .data, class names
MAX_LABEL_BYTES = 16 << 20  # the labels of one photo
MAX_INDEX_BYTES = 2 << 30  # the labels of a whole split

UNSPLIT = "all"
NAMES_FILES = ("classes.txt", "_darknet.labels")

_SPLIT_WORDS = {"train": "train", "training": "train", "trainval": "trainval", "test": "test", "testing": "test"}
_SPLIT_WORDS |= dict.fromkeys(("val", "valid", "validation", "minival"), "val")
_NOT_DATA = ("__MACOSX", "runs")
_PROBES = 32


def split_of(name: str) -> str | None:
    """The split that a name such as `valid`, `train2017` or `instances_val` stands for."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    return next((_SPLIT_WORDS[word] for word in reversed(words) if word in _SPLIT_WORDS), None)


def group_by_split(files: Iterable[Path], root: Path, by_name: bool = False) -> dict[str, list[Path]]:
    """Sorts files by the first folder below `root` that names a split, or `by_name`, also by their own names."""
    groups: dict[str, list[Path]] = {}
    of_folder: dict[Path, str | None] = {}
    for file in files:
        if (folder := file.parent) not in of_folder:
            of_folder[folder] = next(filter(None, map(split_of, folder.relative_to(root).parts)), None)
        split = of_folder[folder] or (by_name and split_of(file.stem)) or UNSPLIT
        groups.setdefault(split, []).append(file)
    return groups


def walk(root: Path) -> list[Path]:
    """The files below a folder in a fixed order, without hidden files, archive litter and training runs."""
    files: list[Path] = []
    seen = set()
    for folder, subfolders, names in os.walk(root, onerror=_raise, followlinks=True):
        real = os.path.realpath(folder)
        is_run = "last.safetensors" in names and Path(folder) != root
        if real in seen or is_run:
            subfolders.clear()
            continue
        seen.add(real)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name not in _NOT_DATA)
        files += map(Path(folder).joinpath, sorted(name for name in names if not name.startswith(".")))
    return files


def _raise(error: OSError) -> None:
    raise error


def photos_among(files: Iterable[Path]) -> list[Path]:
    return list(filter(is_photo, files))


def stem_key(name: str) -> str:
    """macOS and other systems spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", name)


class Folders:
    """Looks files up by stem, whatever the case of their ending. Each folder is listed once."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[Path]]] = {}

    def listing(self, folder: Path) -> dict[str, list[Path]]:
        if folder not in self._listings:
            by_stem = self._listings.setdefault(folder, {})
            for path in sorted(folder.iterdir(), key=str) if is_folder(folder) else ():
                by_stem.setdefault(stem_key(path.stem), []).append(path)
        return self._listings[folder]

    def find(self, folder: Path, stem: str, suffixes: Collection[str]) -> list[Path]:
        return [path for path in self.listing(folder).get(stem_key(stem), ()) if path.suffix.lower() in suffixes]

    def as_on_disk(self, path: Path) -> Path | None:
        found = self.find(path.parent, path.stem, (path.suffix.lower(),))
        return path if path in found else next(iter(found), None)

    def locate(self, entries: Sequence[str], bases: Sequence[Path]) -> list[Path]:
        """The files that `entries` name. They may be relative to any of `bases`, or begin with folders that are gone.

        One rule serves a whole list. Trying each entry on its own could answer a missing photo with its namesake.
        """
        paths = [as_path(entry) for entry in entries]
        probes = paths[:: max(1, len(paths) // _PROBES)]
        depth = min(max((len(path.parts) for path in probes), default=1), _PROBES)
        rules = [(base, dropped) for dropped in range(depth) for base in bases]

        def apply(rule: tuple[Path, int], path: Path) -> Path:
            return rule[0].joinpath(*path.parts[rule[1] :])

        best = max(rules, key=lambda rule: sum(self.as_on_disk(apply(rule, path)) is not None for path in probes))
        return [self.as_on_disk(place) or place for place in (apply(best, path) for path in paths)]


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  Path.is_dir raises on a name that is too long


def as_path(text: str) -> Path:
    """A path as a file states it, perhaps in quotes or with Windows' separators."""
    return Path(text.strip().strip("\"'").replace("\\", "/"))


def read_bytes(path: Path, max_bytes: int) -> bytes:
    """For XML and JSON, whose parsers know the encoding from the bytes."""
    if (size := require_file(path).stat().st_size) > max_bytes:
        raise InputError(f"{path}: {size:,} bytes is above the limit of {max_bytes:,} for this kind of file")
    return path.read_bytes()


def numbered_lines(path: Path, max_bytes: int) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, counted from 1."""
    for number, line in enumerate(read_text(path, max_bytes).split("\n"), 1):
        if (line := line.strip()) and not line.startswith("#"):
            yield number, line


def read_class_names(path: Path) -> list[str]:
    return checked_names([*filter(str.strip, read_text(path, MAX_SETTINGS_BYTES).split("\n"))], path)


def is_names_file(path: Path) -> bool:
    name = path.name.lower()
    return not name.startswith(".") and (name in NAMES_FILES or name.endswith((".names", "_classes.txt")))


def names_among(files: Iterable[Path]) -> list[str] | None:
    """The class names from the files that look like lists of them, which must agree."""
    lists = {path: read_class_names(path) for path in files if is_names_file(path)}
    first = next(iter(lists), None)
    for path, names in lists.items():
        if first and names != lists[first]:
            raise InputError(f"{first} and {path} list different classes; keep only the right one")
    return lists[first] if first else None
