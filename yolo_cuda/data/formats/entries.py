"""Where the entries of a `data.yaml` point to on this machine."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from yolo_cuda.data.formats.folders import Folders, as_path, is_folder
from yolo_cuda.data.formats.splits import split_of
from yolo_cuda.data.records import quoted
from yolo_cuda.utils.errors import InputError

_EXPORTED = ("train", "valid", "test")  # Roboflow's folders


class AbsentEntryError(InputError):
    """An entry is a sound path, but nothing lies there."""


class Entries:
    """`keys` are those of `settings` that name photos."""

    def __init__(self, path: Path, settings: dict[str, Any], keys: list[str], folders: Folders) -> None:
        self._path, self._settings, self._folders = path, settings, folders
        self._entries = {key: settings[key] if isinstance(settings[key], list) else [settings[key]] for key in keys}
        root, here = self._as_path("path", settings.get("path", ".")), path.parent
        roots = [base / root for base in (here, here.parent, Path())] if "path" in settings else []
        tails = [here.joinpath(*root.parts[start:]) for start in range(1, len(root.parts))]
        self._is_root_gone = bool(roots) and not any(map(is_folder, roots))
        self.roots = [*filter(is_folder, tails if self._is_root_gone else roots), here]

    def places(self, key: str) -> list[Path]:
        """The folders, lists and photos that a key names."""
        return list(dict.fromkeys(self._place(key, entry) for entry in self._entries[key]))

    def _place(self, key: str, entry: Any) -> Path:
        given = self._as_path(key, entry)
        if place := self._existing(self._spellings(given)) or self._existing(self._last_parts(given)):
            return place
        never_run = "; its download key is never run" if "download" in self._settings else ""
        if self._is_root_gone:
            cause = f"path is {quoted(self._settings['path'])}, but there is no such folder"
        else:
            cause = f"{key} is {quoted(entry)}, but there is no {str(self.roots[0] / given)[:300]}"
        raise AbsentEntryError(f"{self._path}: {cause}{never_run}")

    def _spellings(self, given: Path) -> list[Path]:
        """Roboflow writes ../train/images for a folder that lies beside the file. One above it is another dataset's."""
        if given.parts[:1] != ("..",):
            return [given]
        beside = Path(*given.parts[1:])
        is_export = "roboflow" in self._settings and any(is_folder(self._path.parent / name) for name in _EXPORTED)
        return [beside] if is_export else [given, beside]

    def _last_parts(self, given: Path) -> Iterator[Path]:
        """For a path from another machine. What is left of it must still tell it from the other entries."""
        texts = (entry for entries in self._entries.values() for entry in entries if isinstance(entry, str))
        others = {as_path(text).parts for text in texts} - {given.parts}
        parts = given.parts
        named = max((index for index, part in enumerate(parts[-2:], len(parts[:-2])) if split_of(part)), default=None)
        for start in range(1, len(parts) if named is None else named + 1):
            if not any(other[start - len(parts) :] == parts[start:] for other in others):
                yield Path(*parts[start:])

    def _existing(self, spellings: Iterable[Path]) -> Path | None:
        for place in (root / spelling for spelling in spellings for root in self.roots):
            if found := self._folders.as_on_disk(place) or (place if is_folder(place) else None):
                return found
        return None

    def _as_path(self, key: str, value: Any) -> Path:
        if not isinstance(value, str):
            raise InputError(f"{self._path}: {key} must be a path, got {quoted(value)}")
        path = as_path(value)
        return Path.home().joinpath(*path.parts[1:]) if path.parts[:1] == ("~",) else path
