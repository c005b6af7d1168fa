"""YOLO labels: for each photo a text file with `class cx cy w h` lines, as fractions of the photo's sides."""

import os
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np

from yolo_cuda.data.formats.drawings import drawings_left_out, find_drawings
from yolo_cuda.data.formats.folders import Folders, is_folder, spread
from yolo_cuda.data.formats.names import NamesFiles, is_names_file
from yolo_cuda.data.formats.parsing import MAX_LABEL_BYTES, first_line, numbered_lines
from yolo_cuda.data.formats.tree import Search, Tree
from yolo_cuda.data.formats.yolo_rows import Reading, decide_reading
from yolo_cuda.data.records import BOX, Box, Problem, Record, to_label, to_number, warning
from yolo_cuda.data.source import Source, SplitLister, listing
from yolo_cuda.utils.errors import InputError

FORMAT = "YOLO"

_PHOTO_FOLDERS = ("images", "jpegimages")
_ROW = re.compile(r"[-+.,\de]+([\s,;]+[-+.,\de]+){3}", re.I)
_PLAIN = Reading(is_polygon=False)


def find_yolo(tree: Tree) -> None:
    """`images/` with `labels/`, or labels beside their photos. Folders at any level may name the splits."""
    claims = tree.search.claims
    if claims.sources and not _may_have_free_labels(tree):
        return
    names = NamesFiles(tree)
    groups: dict[tuple[Path, ...], dict[Path, list[Record]]] = {}
    unlabelled: dict[Path, list[Record]] = {}
    for folder, records in _without_captions(_free_records(tree), tree).items():
        if label := _first_label(records):
            groups.setdefault(names.scopes_for(label.parent, folder), {})[folder] = records
        else:
            unlabelled[folder] = records
    # Where labels lie beside their photos and nothing else is known, any photo below the path belongs to them.
    takes_all = not claims.sources and not any(map(_has_labels_folder, chain(*groups.values())))
    for folder, records in unlabelled.items() if groups else ():
        scopes = names.scopes_for(folder)
        if takes_all or (scopes in groups and _has_labels_folder(folder)):
            groups.get(scopes, next(iter(groups.values())))[folder] = records

    for scopes, folders in groups.items():
        splits: dict[str, list[Record]] = {}
        for folder in sorted(folders, key=lambda folder: folder.parts):
            splits.setdefault(tree.split_of(folder), []).extend(folders[folder])
        path = Path(os.path.commonpath([tree.home_of(folder) for folder in folders]))
        listers = {name: listing(_background_last(records)) for name, records in splits.items()}
        source = yolo_source(FORMAT, path, listers, tree.search)
        names.apply(source, scopes)
        claims.add(source)


def _first_label(records: list[Record]) -> Path | None:
    return next((record.source for record in records if not record.is_background), None)


def _background_last(records: list[Record]) -> list[Record]:
    """The order is part of a split's fingerprint, by which a resumed run knows its data."""
    return sorted(records, key=lambda record: record.is_background)


def _without_captions(found: dict[Path, list[Record]], tree: Tree) -> dict[Path, list[Record]]:
    """Beside other labels, a dataset's worth of text files without any row are notes or captions."""
    kinds: dict[tuple[Path, bool], list[Path]] = {}
    for folder, records in found.items():
        if label := _first_label(records):
            kinds.setdefault((tree.home_of(folder), label.parent == folder), []).append(folder)
    captioned: set[Path] = set()
    for folders in kinds.values() if tree.search.claims.sources or len(kinds) > 1 else ():
        labels = [record.source for folder in folders for record in found[folder] if not record.is_background]
        starts = [first_line(label) for label in spread(labels, 16)]
        if any(starts) and not any(map(is_row, starts)):
            captioned.update(folders)
    return {folder: records for folder, records in found.items() if folder not in captioned}


def _may_have_free_labels(tree: Tree) -> bool:
    """Spares the other sources from listing their photos, which for COCO means parsing every split."""
    texts = list(filter(tree.has_photo_for, tree.files(".txt")))
    return bool(_labels_for_images(tree.root) or tree.search.claims.unaccounted(texts))


def _free_records(tree: Tree) -> dict[Path, list[Record]]:
    """The photos that no other source labels and that we did not draw, by folder."""
    claims, found = tree.search.claims, {}
    for folder, photos in tree.photos_by_folder.items():
        records = pair_with_labels(photos, tree.search.folders)
        found[folder] = [record for record in records if claims.is_free(record.photo, record.source, FORMAT)]
    beside = {
        record.photo: record.source
        for folder, records in found.items()
        if not any(map(is_names_file, tree.listings[folder]))
        for record in records
        if not record.is_background and record.source.parent == folder
    }
    drawings = find_drawings(beside)
    tree.search.problems += drawings_left_out(list(drawings))
    for drawing in drawings:
        claims.account_for(beside[drawing])
    return {folder: [each for each in records if each.photo not in drawings] for folder, records in found.items()}


def is_row(line: str) -> bool:
    return bool(_ROW.match(line))


def pair_with_labels(photos: Iterable[Path], folders: Folders) -> list[Record]:
    """Records that know their label files, but not yet their boxes."""
    records = []
    places: dict[str, list[Path]] = {}
    for photo in photos:
        if (key := str(photo).rpartition(os.sep)[0]) not in places:
            places[key] = list(filter(is_folder, _label_folders(photo.parent)))
        labels = (label for folder in places[key] for label in folders.find(folder, photo.stem, (".txt",)))
        label = next(labels, None)
        records.append(Record(photo, label, normalized=True) if label else Record.background(photo))
    return _background_last(records)


def _label_folders(folder: Path) -> list[Path]:
    """The folder itself comes last. If it is a link, what it points to may be the `images` that has `labels`."""
    real = folder.resolve() if is_folder(folder) else folder
    return [*(_labels_for_images(folder) or _labels_for_images(real)), folder]


def _labels_for_images(folder: Path) -> list[Path]:
    """The folder with `labels` in place of the last `images` in its path."""
    parts = folder.parts
    for index in reversed(range(len(parts))):
        if parts[index].lower() in _PHOTO_FOLDERS:
            return [Path(*parts[:index], word, *parts[index + 1 :]) for word in ("labels", "Labels")]
    return []


def _has_labels_folder(folder: Path) -> bool:
    """A folder of background photos may lack its own, so the folders above it count too."""
    return any(is_folder(labels) for each in (folder, *folder.parents) for labels in _labels_for_images(each))


def yolo_source(
    format: str, path: Path, splits: dict[str, SplitLister], search: Search, rows: str | None = None
) -> Source:
    """A source whose label files are parsed when a split is read. `rows` is what its own settings say they hold."""
    source = Source(format, path, splits)
    source.parse = _Parser(source, rows or search.yolo_rows)
    return source


class _Parser:
    def __init__(self, source: Source, rows: str | None) -> None:
        self._source, self._rows = source, rows
        self._has_long_rows = False

    def __call__(self, records: list[Record], problems: list[Problem]) -> None:
        for record in records:
            if record.normalized:
                self._parse(record)
        if self._has_long_rows and self._reading.remark:
            problems.append(warning(self._reading.remark))

    @cached_property
    def _reading(self) -> Reading:
        if self._rows:
            return Reading(is_polygon=self._rows == "polygon")
        return decide_reading(list(dict.fromkeys(each.source for each in self._source.all_listed() if each.normalized)))

    def _parse(self, record: Record) -> None:
        lines, boxes = [], []
        with record.noting_errors():
            lines = list(numbered_lines(record.source, MAX_LABEL_BYTES))
        for number, line in lines:
            fields, reading = line.partition("#")[0].split(), _PLAIN
            if len(fields) > 5:
                reading, self._has_long_rows = self._reading, True
            try:
                if len(fields) < 5:
                    raise InputError(f"expected `class cx cy w h`, parted by spaces, but found {len(fields)} values")
                corners = reading.corners([to_number(field) for field in fields[1:]])
                boxes.append(Box(corners, to_label(fields[0], self._source.names), number))
            except InputError as error:  # `noting_errors` would double the time of a row
                record.errors.append(f"{record.where(number)}: {error}")
        record.boxes = np.array(boxes, BOX)
