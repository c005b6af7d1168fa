"""Datasets whose parts are named by a `data.yaml` or by Darknet's `.data`."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from yolo_cuda.common.class_names import read_names
from yolo_cuda.data.formats.entries import AbsentEntryError, Entries
from yolo_cuda.data.formats.lists import listed_photos, places_around
from yolo_cuda.data.formats.names import NamesFiles
from yolo_cuda.data.formats.parsing import head
from yolo_cuda.data.formats.settings_files import read_darknet_data, read_yaml, with_count, yaml_names
from yolo_cuda.data.formats.splits import UNSPLIT
from yolo_cuda.data.formats.tree import Search, Tree
from yolo_cuda.data.formats.yolo import FORMAT, pair_with_labels, yolo_source
from yolo_cuda.data.records import Problem, Record, checked_names, quoted, warning
from yolo_cuda.data.source import Source
from yolo_cuda.media.photos import is_photo
from yolo_cuda.utils.errors import InputError

SETTINGS_SUFFIXES = (".yaml", ".yml", ".data")

_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_TASK_ROWS = {"segment": "polygon", "obb": "polygon", "pose": "box"}


def find_settings(tree: Tree) -> None:
    claims, sources = tree.search.claims, []
    for folder in tree.listings:
        paths = [path for path in _settings_in(tree, folder) if _describes_dataset(path)]
        paths = [path for path in paths if path.name.lower() == "data.yaml"] or paths
        found = [source for path in paths if (source := _open_in_tree(path, tree))]
        _refuse_rivals(found, tree.search)
        sources += found
    for source in sources:
        claims.add(source)
    if sources:
        leave_out_unlisted(sources, tree)


def _settings_in(tree: Tree, folder: Path) -> list[Path]:
    return [folder / name for name in tree.listings[folder] if name.lower().endswith(SETTINGS_SUFFIXES)]


def _describes_dataset(path: Path) -> bool:
    if path.suffix.lower() == ".data":
        return bool(re.search(rb"^\s*(classes|train|valid|names)\s*=", head(path), re.I | re.M))
    if path.stem.lower() in ("data", "dataset"):
        return path.is_file()
    with suppress(InputError, OSError):
        return b"names" in head(path).lower() and {"train", "names"} <= read_yaml(path).keys()
    return False


def _open_in_tree(path: Path, tree: Tree) -> Source | None:
    """A file further down that leads to no photos may be any project's leftover, so it stops nothing."""
    is_top = path.parent == tree.root
    try:
        source = open_settings(path, tree.search)
        if not source.splits:
            tree.yaml_names[path.parent] = source.names or []
            return None
        if not is_top and not any(source.readable_splits()):
            source.listed(next(iter(source.splits)))
    except InputError as error:
        if is_top:
            raise
        tree.search.problems.append(warning(f"{error}; so this file is not used"))
        return None
    return source


def _refuse_rivals(sources: list[Source], search: Search) -> None:
    """Two files in one folder may be two datasets, but not two opinions on the same photos."""
    owners: dict[str, Source] = {}
    for source in sources if len(sources) > 1 else ():
        for record in source.all_listed():
            if (other := owners.setdefault(search.folders.place(record.photo), source)) is not source:
                both = f"both {other.path.name} and {source.path.name}"
                raise InputError(f"{source.path.parent}: {both} describe a dataset; give one of them")


def leave_out_unlisted(sources: list[Source], tree: Tree) -> None:
    """Counts the labelled photos that belong to a source, though it does not list them.

    They lie in the same dataset folder as its photos, or below its file without class names of their own.
    """
    claims, folders = tree.search.claims, tree.search.folders
    free = pair_with_labels((photo for photo in tree.photos if not claims.has(photo)), folders)
    if not (unlisted := [record for record in free if not record.is_background]):
        return
    names, folder_of = NamesFiles(tree), {folders.place(photo): photo.parent for photo in tree.photos}
    for source in sources:
        here, own = source.path.parent, (folders.place(record.photo) for record in source.all_listed())
        used = {folder_of[place] for place in own if place in folder_of}
        homes, reaches_out = set(map(tree.home_of, used)), not all(folder.is_relative_to(here) for folder in used)
        for record in (record for record in unlisted if not claims.has(record.photo)):
            folder = record.photo.parent
            is_at_home, is_below = tree.home_of(folder) in homes, folder.is_relative_to(here)
            has_own_names = any(here in scope.parents for scope in names.scopes_for(record.source.parent, folder))
            if (is_at_home and (is_below or reaches_out)) or (is_below and not has_own_names):
                claims.leave_out(source, record.photo, record.source)


def open_settings(path: Path, search: Search) -> Source:
    """A YAML file with only names gives a source without splits."""
    search.claims.account_for(path)
    source = _open_darknet(path, search) if path.suffix.lower() == ".data" else _open_yaml(path, search)
    if not source.splits and not (source.names and path.suffix.lower() != ".data"):
        raise InputError(f"{path}: it names no photos; expected at least one of the keys train, val and test")
    return source


def _split_keys(settings: dict[str, Any]) -> dict[str, str]:
    """Each split's key. CVAT calls a key after its subset, whatever that is called, and the list after the key."""
    keys = {split: key for key, split in _SPLIT_KEYS.items() if key in settings}
    for key, value in settings.items():
        is_subset = isinstance(value, str) and value.lower().removeprefix("data/") == f"{key}.txt"
        if is_subset and key not in (*_SPLIT_KEYS, "names", UNSPLIT):
            keys[key] = key
    return keys


def _open_yaml(path: Path, search: Search) -> Source:
    settings = read_yaml(path)
    names = with_count(yaml_names(settings.get("names"), path), settings.get("nc"), path)
    keys = _split_keys(settings)
    entries = Entries(path, settings, list(keys.values()), search.folders)

    def photos_of(key: str, problems: list[Problem]) -> list[Path]:
        return [photo for place in entries.places(key) for photo in _photos_at(place, entries.roots, search, problems)]

    rows = "box" if "kpt_shape" in settings else _TASK_ROWS.get(str(settings.get("task"))[:9])
    # Roboflow names all three folders, whichever of them the export holds.
    optional = ("test", "val") if "roboflow" in settings else ("test",)
    return _source(path, names, _present(keys, optional, entries.places, search), photos_of, search, rows)


def _photos_at(place: Path, roots: list[Path], search: Search, problems: list[Problem]) -> list[Path]:
    if place.is_dir():
        return Tree(place, search).photos
    if is_photo(place):
        return [place]
    search.claims.account_for(place)
    return listed_photos(place, search.folders, problems, roots)


def _open_darknet(path: Path, search: Search) -> Source:
    settings, folders = read_darknet_data(path), search.folders

    def file_of(key: str) -> Path:
        if found := folders.as_on_disk(folders.locate([settings[key]], places_around(path))[0]):
            return found
        raise AbsentEntryError(f"{path}: {key} is {quoted(settings[key])}, but there is no such file")

    names = None
    if "names" in settings:
        search.claims.account_for(file := file_of("names"))
        names = read_names(file, skip_spacing=True)
        names = checked_names(names if str(len(names)) == settings.get("classes") else read_names(file), file)
    keys = _present(_split_keys(settings), ("test",), file_of, search)
    names = with_count(names, settings.get("classes"), path)

    def photos_of(key: str, problems: list[Problem]) -> list[Path]:
        return _photos_at(file_of(key), [path.parent], search, problems)

    return _source(path, names, keys, photos_of, search)


def _present(
    keys: dict[str, str], optional: tuple[str, ...], find: Callable[[str], object], search: Search
) -> dict[str, str]:
    """The keys without those optional splits that are absent, as long as any other is left."""
    present = dict(keys)
    for split in filter(keys.__contains__, optional):
        try:
            find(keys[split])
        except AbsentEntryError as error:
            if len(present) > 1:
                del present[split]
                search.problems.append(warning(f"{error}; so there is no {split} split"))
    return present


def _source(
    path: Path,
    names: list[str] | None,
    keys: dict[str, str],
    photos_of: Callable[[str, list[Problem]], list[Path]],
    search: Search,
    rows: str | None = None,
) -> Source:
    def list_split(key: str, problems: list[Problem]) -> list[Record]:
        records = pair_with_labels(photos_of(key, problems), search.folders)
        if label := next((record.source for record in records if not record.is_background), None):
            problems += _disagreement(path, names, label.with_name("classes.txt"))
        return records

    source = yolo_source(FORMAT, path, {split: partial(list_split, key) for split, key in keys.items()}, search, rows)
    source.names = names
    return source


def _disagreement(path: Path, names: list[str] | None, file: Path) -> list[Problem]:
    """labelImg numbers its labels by the classes.txt that it keeps beside them."""
    with suppress(InputError, OSError):
        if names and read_names(file) != names:
            return [warning(f"{file}: it lists other classes than {path}, whose names are used")]
    return []
