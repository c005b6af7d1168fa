"""The datasets under several paths as one: their splits side by side, and their classes merged by name."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from yolo_cuda.common.class_names import goes_by_number, has_names, match_classes, name_key
from yolo_cuda.data.formats import find_sources
from yolo_cuda.data.records import Problem, Record, checked_names, counted, listed, warning
from yolo_cuda.data.source import Source
from yolo_cuda.utils.errors import InputError

_SPLIT_ORDER = {"train": 0, "val": 1, "test": 2}


class Part(NamedTuple):
    """One split of one source."""

    source: Source
    split: str


class Catalog:
    """A single source is read only as far as it is used. Several are read as far as their classes require."""

    def __init__(self, paths: Sequence[Path], yolo_rows: str | None, problems: list[Problem]) -> None:
        self._problems = problems
        self.claims = find_sources(paths, yolo_rows, problems)
        self.sources = self.claims.sources
        self.parts = [Part(source, split) for source in self.sources for split in source.splits]
        self.records_read: dict[Part, list[Record]] = {}
        self._label_count = 0
        self._names: list[str] | None = None
        self._labels: dict[Source, np.ndarray] = {}
        if len(self.sources) > 1:
            self._names, self._labels = _merged_classes(self.sources, problems)

    @property
    def splits(self) -> list[str]:
        names = dict.fromkeys(part.split for part in self.parts)
        return sorted(names, key=lambda name: _SPLIT_ORDER.get(name, len(_SPLIT_ORDER)))

    @property
    def names(self) -> list[str]:
        """Where only the labels tell the classes, those of the splits read so far, or of all if none is read yet."""
        if self._names is not None:
            return self._names
        (source,) = self.sources
        if not (source.names or self.records_read):
            self.records(Part(source, split) for split in source.readable_splits())
        return _numbers(self._label_count) if source.names is None else source.names

    @property
    def category_ids(self) -> list[int | str]:
        names = self.names
        ids = next((source.category_ids for source in self.sources if source.names == names), None)
        return ids or list(range(len(names)))

    @property
    def left_out(self) -> list[Problem]:
        """A warning for each source whose own lists pass over labelled photos."""
        return [
            warning(f"{source.path}: its lists leave out {counted(len(files), 'labelled photo')}: {listed(files)}")
            for source in self.sources
            if (files := source.left_out)
        ]

    def parts_named(self, split: str) -> list[Part]:
        return [part for part in self.parts if part.split == split]

    def records(self, parts: Iterable[Part]) -> list[Record]:
        return [record for part in parts for record in self._read(part)]

    def _read(self, part: Part) -> list[Record]:
        if part not in self.records_read:
            records, problems = part.source.read(part.split)
            self._problems += problems
            if part.source in self._labels:
                records = [_relabelled(record, self._labels[part.source]) for record in records]
            elif part.source.names is None:
                labels = (max(record.boxes["label"].tolist(), default=-1) for record in records)
                self._label_count = max(self._label_count, max(labels, default=-1) + 1)
            self.records_read[part] = records
        return self.records_read[part]


def _numbers(count: int) -> list[str]:
    return [str(label) for label in range(count)]


def _relabelled(record: Record, labels: np.ndarray) -> Record:
    boxes = record.boxes.copy()
    boxes["label"] = labels[boxes["label"]]
    return replace(record, boxes=boxes)


def _merged_classes(sources: list[Source], problems: list[Problem]) -> tuple[list[str], dict[Source, np.ndarray]]:
    """The classes in the order in which they turn up, and for the sources that differ, each class's new label."""
    classes = {source: names for source in sources if (names := _all_names(source))}
    first = next(iter(classes.values()), [])
    if all(names == first for names in classes.values()):
        return first, {}
    _require_names(classes)
    merged: list[str] = []
    spellings = {source: _merge(source, names, merged, problems) for source, names in classes.items()}
    if not any(source.is_ordered for source in classes):
        merged.sort()
    labels = {name: label for label, name in enumerate(checked_names(merged, sources[0].given))}
    return merged, {source: np.array([labels[name] for name in names]) for source, names in spellings.items()}


def _all_names(source: Source) -> list[str]:
    if source.names is None:
        return _numbers(max(source.labels_in_use(), default=-1) + 1)
    if source.category_ids is not None:
        for split in source.splits:
            source.listed(split)
    return source.names


def _require_names(classes: dict[Source, list[str]]) -> None:
    numbered = next((source for source, names in classes.items() if not has_names(names)), None)
    for source, names in classes.items():
        if numbered and goes_by_number(classes[numbered], names):
            cause = f"its {numbered.format} labels have class numbers but no names"
            other = f"the classes of the {source.format} labels in {source.path}, such as {names[0]!r}"
            advice = "name them in a classes.txt or data.yaml"
            raise InputError(f"{numbered.path}: {cause}, so they cannot be merged with {other}; {advice}")


def _merge(source: Source, names: list[str], merged: list[str], problems: list[Problem]) -> list[str]:
    """Adds the classes that are new to `merged`, and returns how each of `names` is spelt there."""
    own = list(dict.fromkeys(names))
    if len(own) < len(names):
        _refuse_repeats(source, names)
    labels = match_classes(own, merged) if merged else [-1] * len(own)
    uses, own_names = Counter(labels), set(own)
    other_spellings = {name_key(name): name for name in merged if name not in own_names}
    spellings = {}
    for name, label in zip(own, labels, strict=True):
        alike = other_spellings.get(name_key(name))
        if alike and (label < 0 or uses[label] > 1):
            cause = "and one of the datasets tells such spellings apart"
            raise InputError(f"{source.path}: its class {name!r} may be {alike!r}, {cause}; spell them alike")
        spellings[name] = name if label < 0 else merged[label]
        if spellings[name] != name:
            problems.append(warning(f"{source.path}: its class {name!r} is taken to be {spellings[name]!r}"))
    merged += (name for name, label in zip(own, labels, strict=True) if label < 0)
    return [spellings[name] for name in names]


def _refuse_repeats(source: Source, names: list[str]) -> None:
    """A repeated name is harmless if only one of its classes has boxes, as with Roboflow's top category."""
    for name, count in Counter(names[label] for label in source.labels_in_use()).items():
        if count > 1:
            raise InputError(f"{source.path}: {count} of its classes are called {name!r}, so they cannot merge by name")
