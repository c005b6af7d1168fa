"""What Pascal VOC and labelme share: for each photo one file, whose boxes carry their classes' names."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

import numpy as np

from yolo_cuda.data.formats.folders import as_path
from yolo_cuda.data.formats.splits import is_role, split_of
from yolo_cuda.data.formats.tree import Tree, by_folder
from yolo_cuda.data.identity import normalized
from yolo_cuda.data.records import Record, checked_names
from yolo_cuda.data.source import Source, listing

# Fills in a record, numbers new class names in the dict, and returns the photo's name as the file states it.
ReadFile = Callable[[Record, dict[str, int]], str]


class Counterparts:
    """Finds the files of a path's stem that lie nearest to it, as val/images/1.jpg does to val/annotations/1.xml."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, list[Path]] = {}
        self._nearness: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
        self._indexed: dict[str, dict[tuple[str, ...], list[Path]]] = {}
        for path in files:
            self._files.setdefault(normalized(path.stem), []).append(path)

    def of(self, path: Path) -> list[Path]:
        stem = normalized(path.stem)
        if len(files := self._files.get(stem, [])) < 2:
            return files
        if stem not in self._indexed:
            index = self._indexed[stem] = {}
            for file in files:
                for key in self._keys(file):
                    index.setdefault(key, []).append(file)
        return next(filter(None, map(self._indexed[stem].get, self._keys(path))), files)

    def _keys(self, path: Path) -> list[tuple[str, ...]]:
        if (folders := path.parts[:-1]) not in self._nearness:
            own = [folder for folder in folders if not is_role(folder)]
            split = next(filter(None, map(split_of, reversed(own))), "")
            keys = [("beside", *folders), ("parallel", *own), ("sibling", split, *folders[:-1]), ("split", split)]
            self._nearness[folders] = keys
        return self._nearness[folders]


def group_by_home(tree: Tree, files: Iterable[Path], inner: Collection[Path] = ()) -> dict[Path, list[Path]]:
    """Files by their dataset's folder. The `inner` folders count as such even if they are named as a split."""
    homes: dict[Path, list[Path]] = {}
    for folder, group in by_folder(files).items():
        home = tree.home_of(folder)
        homes.setdefault(next(each for each in (folder, *folder.parents) if each == home or each in inner), []).extend(
            group
        )
    return homes


def read_source(
    tree: Tree, format: str, home: Path, files: list[Path], photos: Counterparts, read: ReadFile
) -> Source | None:
    """The files whose photos have no labels yet, or None if there are none.

    All are read at once: the class numbers, in alphabetical order, must not depend on the splits in use.
    """
    claims = tree.search.claims
    files = [file for file in files if len(own := photos.of(file)) != 1 or claims.is_free(own[0], file, format)]
    if not files:
        return None
    found: dict[str, int] = {}
    records = [_read_record(file, photos, read, found) for file in files]
    _refuse_namesakes(tree, tree.home_of(home), records)
    names = checked_names(sorted(found), home) if found else []
    renumber(records, list(found), names)
    splits: dict[str, list[Record]] = {}
    for record in records:
        splits.setdefault(tree.split_of(record.source.parent), []).append(record)
    background = tree.background_beside(records)
    for record in background:
        splits.get(tree.split_of(record.photo.parent), []).append(record)
    return Source(format, home, {name: listing(each) for name, each in splits.items()}, names, is_ordered=False)


def renumber(records: Iterable[Record], names: list[str], new_names: list[str]) -> None:
    positions = {name: label for label, name in enumerate(new_names)}
    labels = np.array([positions[name] for name in names], int)
    for record in records:
        record.boxes["label"] = labels[record.boxes["label"]]


def _read_record(file: Path, photos: Counterparts, read: ReadFile, labels: dict[str, int]) -> Record:
    """The file's own name comes first, since the name in it goes stale when files are renamed."""
    same_stem = photos.of(file)
    record = Record(next(iter(same_stem), file), file)
    with record.noting_errors():
        stated = as_path(read(record, labels)).name
        found = same_stem or photos.of(file.parent / stated)
        if len(found) > 1:
            found = [photo for photo in found if photo.name == stated] or found
        if len(found) == 1:
            record.photo = found[0]
        else:
            cause = f"it fits both {found[0]} and {found[1]}" if found else "there is no photo for it"
            record.errors.append(f"{file}: {cause}")
    return record


def _refuse_namesakes(tree: Tree, home: Path, records: list[Record]) -> None:
    """A file whose photo is missing must not take a namesake from another folder, or from another dataset."""
    files, claims = Counterparts(record.source for record in records), Counter(record.photo for record in records)
    kind = records[0].source.suffix[1:].upper()
    homes = {record.photo: tree.home_of(record.photo.parent) for record in records if record.photo != record.source}
    others = tree.labelled_homes - {home} if home in homes.values() else set()
    for record in records:
        if claims[record.photo] > 1 and files.of(record.photo) != [record.source]:
            cause = f"there is no photo for it; another {kind} file describes {record.photo}"
            record.errors.append(f"{record.source}: {cause}")
        elif homes.get(record.photo) in others:
            record.errors.append(f"{record.source}: there is no photo for it; {record.photo} is another dataset's")
            record.photo = record.source
