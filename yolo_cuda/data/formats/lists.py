"""List files: `photo.jpg x1,y1,x2,y2,class ...` lines in pixels, or Darknet's bare paths of photos with YOLO labels."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from yolo_cuda.data.formats.folders import (
    MAX_INDEX_BYTES,
    UNSPLIT,
    Folders,
    group_by_split,
    is_names_file,
    names_among,
    numbered_lines,
)
from yolo_cuda.data.formats.yolo import read_yolo_split
from yolo_cuda.data.records import BOX, Box, Listing, Problem, Record, quoted, to_label, to_number
from yolo_cuda.media.images import PHOTO_SUFFIXES
from yolo_cuda.utils.errors import InputError

# Paths may hold spaces, so a path runs up to the last photo ending on its line.
_PHOTO_END = re.compile(rf"\.(?:{'|'.join(suffix[1:] for suffix in sorted(PHOTO_SUFFIXES))})[\"']?(?=\s|$)", re.I)


def places_around(path: Path) -> list[Path]:
    """The folders that a relative path in this file may start from."""
    return [path.parent, *path.absolute().parents[1:3], Path(), path.parent / "images"]


def listed_photos(path: Path, more_places: Sequence[Path] = ()) -> list[Path]:
    entries = [line for _, line in numbered_lines(path, MAX_INDEX_BYTES)]
    return Folders().locate(entries, [*places_around(path), *more_places])


def open_lists(root: Path, lists: list[Path]) -> Listing:
    names = names_among(sorted({file for path in lists for file in path.parent.iterdir()}))
    groups = group_by_split(lists, root, by_name=True)
    return Listing("list", {split: partial(_read_lists, group, names) for split, group in groups.items()}, names)


def open_list_folder(root: Path, files: list[Path]) -> Listing | None:
    """Lists such as `train.txt` in the folder itself, or Roboflow's `train/_annotations.txt`."""
    texts = [path for path in files if path.suffix.lower() == ".txt" and not is_names_file(path)]
    lists = [
        path for path in texts if (path.parent == root or path.stem == "_annotations") and _starts_with_photo(path)
    ]
    by_split = [
        path for split, group in group_by_split(lists, root, True).items() if split != UNSPLIT for path in group
    ]
    return open_lists(root, by_split or lists) if lists else None


def _starts_with_photo(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = (line for line in file.read(4096).split("\n") if line.strip() and not line.startswith("#"))
    return not path.name.upper().startswith("README") and bool(_PHOTO_END.search(next(lines, "")))


def _read_lists(paths: list[Path], names: list[str] | None, problems: list[Problem]) -> list[Record]:
    return [record for path in paths for record in _read_list(path, names, problems)]


def _read_list(path: Path, names: list[str] | None, problems: list[Problem]) -> list[Record]:
    lines = []
    for number, line in numbered_lines(path, MAX_INDEX_BYTES):
        if ends := [match.end() for match in _PHOTO_END.finditer(line)]:
            lines.append((number, line[: ends[-1]], line[ends[-1] :]))
        else:
            problems.append(Problem(f"{path}, line {number}: expected a photo's path first, got {quoted(line)}"))
    photos = Folders().locate([entry for _, entry, _ in lines], places_around(path))
    if not any(boxes for _, _, boxes in lines):
        return read_yolo_split(photos, names, problems, listed=True)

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
