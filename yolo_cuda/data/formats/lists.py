"""List files: `photo.jpg x1,y1,x2,y2,class ...` lines in pixels, or Darknet's bare paths of photos with YOLO labels."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from yolo_cuda.data.formats.folders import Folders, suffix_of
from yolo_cuda.data.formats.names import NamesFiles, is_names_or_readme
from yolo_cuda.data.formats.parsing import MAX_INDEX_BYTES, first_line, numbered_lines
from yolo_cuda.data.formats.splits import UNSPLIT, split_of
from yolo_cuda.data.formats.tree import Search, Tree
from yolo_cuda.data.formats.yolo import pair_with_labels, yolo_source
from yolo_cuda.data.records import BOX, Box, Problem, Record, listed, quoted, to_label, to_number, warning
from yolo_cuda.data.source import Source
from yolo_cuda.media.photos import PHOTO_SUFFIXES
from yolo_cuda.utils.errors import InputError

FORMAT = "list"

# Paths may hold spaces, so a path runs up to the last photo ending on its line.
_PHOTO_END = re.compile(rf"\.(?:{'|'.join(suffix[1:] for suffix in sorted(PHOTO_SUFFIXES))})[\"']?(?=\s|$)", re.I)
_BOXES = re.compile(r"\s+[-.\d]+\s*,")


def places_around(path: Path) -> list[Path]:
    """The folders that a relative path in this file may start from."""
    return [path.parent, *path.absolute().parents[1:3], Path(), path.parent / "images"]


def listed_photos(
    path: Path, folders: Folders, problems: list[Problem], more_places: Sequence[Path] = ()
) -> list[Path]:
    """Such a list is often a folder's listing, with whatever else lay there."""
    lines = [line for _, line in numbered_lines(path, MAX_INDEX_BYTES)]
    entries = list(filter(_ends_with_photo, lines))
    if others := [quoted(line) for line in lines if not _ends_with_photo(line)]:
        problems.append(warning(f"{path}: not photos by their endings, so not used: {listed(others)}"))
    return folders.locate(entries, [*places_around(path), *more_places])


def _ends_with_photo(line: str) -> bool:
    return suffix_of(line.rstrip("\"'")) in PHOTO_SUFFIXES


def open_lists(path: Path, lists: dict[Path, str], search: Search) -> Source:
    """`lists` has each file's split."""
    source = yolo_source(FORMAT, path, {}, search)
    for split in dict.fromkeys(lists.values()):
        files = [file for file in lists if lists[file] == split]
        source.splits[split] = partial(_read_lists, files, source, search.folders)
    return source


def find_lists(tree: Tree) -> None:
    """Lists such as `train.txt` in a dataset's folder, or Roboflow's `train/_annotations.txt`."""
    claims = tree.search.claims
    texts = [path for path in tree.files(".txt") if not tree.has_photo_for(path) or split_of(path.stem)]
    lists = claims.unaccounted([path for path in texts if _is_list(path, tree)])
    homes = {tree.home_of(path.parent) for path in lists}
    lists += (path for path in texts if path.parent in homes and _is_emptied(path))
    groups: dict[tuple[bool, Path], dict[Path, str]] = {}
    for path, split in tree.splits_of_files(lists).items():
        claims.account_for(path)
        if split != UNSPLIT or not _only_repeats_tree(path, tree):
            groups.setdefault((split == UNSPLIT, tree.home_of(path.parent)), {})[path] = split
    # A list without a split may be the one that the splits were cut from, so it comes last.
    for (_, home), group in sorted(groups.items()):
        source, names = open_lists(home, group, tree.search), NamesFiles(tree)
        names.apply(source, names.scopes_for(home))
        claims.add(source)


def _is_list(path: Path, tree: Tree) -> bool:
    """Away from its dataset's folder, a list of bare paths may be any fold or selection."""
    if is_names_or_readme(path.name) or not (end := _PHOTO_END.search(line := first_line(path))):
        return False
    rest = line[end.end() :]
    is_at_home = path.parent == tree.home_of(path.parent) and tree.has_photos_below(path.parent)
    if not rest:
        return is_at_home or path.parent == tree.root or path.stem == "_annotations"
    return bool(_BOXES.match(rest)) or path.stem in ("train", "val", "valid", "test", "_annotations")


def _is_emptied(path: Path) -> bool:
    """Validation photos must not stand in for training photos whose list was lost."""
    return path.stem.lower() == "train" and not first_line(path)


def _only_repeats_tree(path: Path, tree: Tree) -> bool:
    """Whether a list has no boxes, and only photos that are found without it."""
    if not all(_ends_with_photo(line) for _, line in numbered_lines(path, MAX_INDEX_BYTES)):
        return False
    folders = tree.search.folders
    known = set(map(folders.place, tree.photos))
    return all(
        folders.place(photo) in known or not folders.as_on_disk(photo) for photo in listed_photos(path, folders, [])
    )


def _read_lists(paths: list[Path], source: Source, folders: Folders, problems: list[Problem]) -> list[Record]:
    return [record for path in paths for record in _read_list(path, source.names, folders, problems)]


def _read_list(path: Path, names: list[str] | None, folders: Folders, problems: list[Problem]) -> list[Record]:
    lines = []
    for number, line in numbered_lines(path, MAX_INDEX_BYTES):
        if ends := [match.end() for match in _PHOTO_END.finditer(line)]:
            lines.append((number, line[: ends[-1]], line[ends[-1] :]))
        else:
            problems.append(Problem(f"{path}, line {number}: expected a photo's path first, got {quoted(line)}"))
    photos = folders.locate([entry for _, entry, _ in lines], places_around(path))
    if not any(boxes for _, _, boxes in lines):
        return pair_with_labels(photos, folders)

    records: dict[Path, Record] = {}
    rows: dict[Path, list[Box]] = {}
    for photo, (number, _, boxes) in zip(photos, lines, strict=True):
        record = records.setdefault(photo, Record(photo, path, line=number))  # a photo may have a line for each box
        with record.noting_errors(number):
            fields = ",".join(part.strip() for part in boxes.split(",")).split()
            rows.setdefault(photo, []).extend(_box(field, names, number) for field in fields)
    for photo, record in records.items():
        record.boxes = np.array(rows[photo], BOX)
    return list(records.values())


def _box(text: str, names: list[str] | None, line: int) -> Box:
    if len(fields := text.split(",")) != 5:
        raise InputError(f"expected x1,y1,x2,y2,class, got {quoted(text)}")
    x1, y1, x2, y2 = map(to_number, fields[:4])
    return Box((x1, y1, x2, y2), to_label(fields[4], names), line)
