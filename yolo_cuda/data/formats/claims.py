"""Gives each photo to the first source that labels it, and knows which label files are accounted for."""

import filecmp
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from yolo_cuda.data.formats.folders import Folders
from yolo_cuda.data.records import Problem, Record, counted, listed, warning
from yolo_cuda.data.source import Source


class Claims:
    """A source's photos are listed only once another source or a stray file makes it matter."""

    def __init__(self, folders: Folders) -> None:
        self.sources: list[Source] = []
        self._folders = folders
        self._given = Path()
        self._first = 0  # the first of the sources under the path in hand
        self._indexed = 0
        self._labels: dict[str, Path] = {}  # for each claimed photo's place, its label file
        self._namesakes: dict[str, dict[str, list[Path]]] = {}  # claimed photos of this path, by format and file name
        self._files: set[str] = set()
        self._outranked: dict[Path, dict[str, Path]] = {}  # for label files that lost, the winners by photo's place
        self._left_out: dict[str, tuple[Source, list[Path]]] = {}  # by photo's place: whose lists, and its label files
        self._barred: set[str] = set()  # those of them that were left out under the path in hand

    def begin(self, path: Path) -> None:
        """The sources to come are found under this path."""
        self._index()
        self._given, self._first, self._namesakes, self._barred = path, len(self.sources), {}, set()

    def add(self, source: Source) -> None:
        """Takes a source without the photos that earlier ones have labelled."""
        # A file that describes the given folder is as good as given, whatever is added to the folder later.
        source.given = source.path if source.path.parent == self._given and source.path.is_file() else self._given
        if self.sources:
            source.keep(lambda record: self.is_free(record.photo, record.source, source.format))
        if source.splits:
            self.sources.append(source)

    def is_free(self, photo: Path, label: Path, format: str) -> bool:
        """Whether no source has labels for the photo yet. If one has, `label` is noted as outranked."""
        if not self.sources:
            return True
        self._index()
        place = self._folders.place(photo)
        if place in self._barred:
            self._left_out[place][1].append(label)
            return False
        if (winner := self._labels.get(place) or self._label_of_copy(photo, format)) is None:
            return True
        if label != photo and self._folders.place(winner) != self._folders.place(label):
            self.account_for(label)
            self._outranked.setdefault(label, {})[place] = winner
        return False

    def has(self, photo: Path) -> bool:
        self._index()
        place = self._folders.place(photo)
        return place in self._labels or place in self._barred

    def leave_out(self, source: Source, photo: Path, label: Path) -> None:
        """Notes a labelled photo that the source's own lists pass over. Only a further path brings it back."""
        self._left_out[self._folders.place(photo)] = source, [label]
        self._barred.add(self._folders.place(photo))

    def account_for(self, file: Path) -> None:
        self._files.add(self._folders.place(file))

    def files(self) -> set[Path]:
        """The files accounted for so far, such as lists, settings and class names."""
        return set(map(Path, self._files))

    def unaccounted(self, files: list[Path]) -> list[Path]:
        if files := [file for file in files if self._folders.place(file) not in self._files]:
            self._index()
        return [file for file in files if self._folders.place(file) not in self._files]

    def end(self) -> list[Problem]:
        """Drops the sources of this path that have none of their photos, so that they do not stop their neighbours."""
        own = self.sources[self._first :]
        strays = [source for source in own if self._has_lost_its_photos(source)] if len(own) > 1 else []
        if len(strays) in (0, len(own)):
            return []
        self._index()
        self.sources = [source for source in self.sources if source not in strays]
        self._indexed = len(self.sources)
        return list(map(_note_lost_photos, strays))

    def settle(self) -> None:
        """Once all paths are searched: what stays left out, and whose background each unlabelled photo is."""
        if self._left_out:
            self._index()
        for place, (source, labels) in self._left_out.items():
            if place not in self._labels:
                source.left_out.append(labels[0])
            self._files.update(map(self._folders.place, labels))
        if len(self.sources) > 1:
            self._settle_background()

    def _settle_background(self) -> None:
        """A photo is background only if no source labels it, and then in one source only."""
        owners: dict[str, Source] = {}

        def is_own(source: Source, record: Record) -> bool:
            if not record.is_background:
                return True
            return not self.has(record.photo) and owners.setdefault(self._folders.place(record.photo), source) is source

        self._index()
        for source in self.sources:
            source.keep(partial(is_own, source))
        self.sources = [source for source in self.sources if source.splits]

    def warnings(self) -> Iterator[Problem]:
        """For the labels that were outranked, folder by folder."""
        by_folder: dict[Path, list[Path]] = {}
        for label in self._outranked:
            by_folder.setdefault(label.parent, []).append(label)
        for folder, labels in by_folder.items():
            count = counted(sum(len(self._outranked[label]) for label in labels), "photo")
            winner, names = next(iter(self._outranked[labels[0]].values())), listed([label.name for label in labels])
            yield warning(f"{folder}: for {count}, other labels such as {winner} are used in place of those in {names}")

    def _has_lost_its_photos(self, source: Source) -> bool:
        records = list(source.all_listed())
        photos = (record.photo for record in records if record.is_background or record.photo != record.source)
        return bool(records) and not any(map(self._folders.as_on_disk, photos))

    def _label_of_copy(self, photo: Path, format: str) -> Path | None:
        """Converters copy each photo under its name, so that it then lies in the folder once for each format."""
        for other_format, by_name in self._namesakes.items():
            for other in by_name.get(photo.name, ()) if other_format != format else ():
                with suppress(OSError, ValueError):
                    if filecmp.cmp(photo, other, shallow=False):
                        return self._labels[self._folders.place(other)]
        return None

    def _index(self) -> None:
        while self._indexed < len(self.sources):
            source = self.sources[self._indexed]
            self._indexed += 1
            by_name = self._namesakes.setdefault(source.format, {})
            for record in source.all_listed():
                if not record.is_background:
                    self._labels[self._folders.place(record.photo)] = record.source
                    by_name.setdefault(record.photo.name, []).append(record.photo)
                    self.account_for(record.source)


def _note_lost_photos(source: Source) -> Problem:
    records = list(source.all_listed())
    files = list(dict.fromkeys(record.source for record in records if not record.is_background))
    example = f", such as {records[0].photo}" if records[0].photo not in files else ""
    return warning(
        f"{listed(files) or source.path}: labels or lists not used, as none of their photos is there{example}"
    )
