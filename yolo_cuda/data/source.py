"""One recognised dataset in one format, whose splits are read when they are called for."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from yolo_cuda.data.records import Problem, Record
from yolo_cuda.utils.errors import InputError

SplitLister = Callable[[list[Problem]], list[Record]]


def listing(records: list[Record]) -> SplitLister:
    """For a split whose records are at hand."""
    return lambda _: records


@dataclass(eq=False)
class Source:
    format: str
    path: Path  # its folder, or the file that describes it
    splits: dict[str, SplitLister]
    names: list[str] | None = None  # None where classes are only numbered
    category_ids: list[int | str] | None = None  # COCO's; they and `names` grow as splits are listed
    is_ordered: bool = True  # or the files only name the classes, and their order is alphabetical
    parse: Callable[[list[Record], list[Problem]], None] | None = None  # fills in the boxes, if listing has not
    given: Path = Path()  # the path under which it was found
    left_out: list[Path] = field(default_factory=list)  # label files that its own lists do not name
    _listed: dict[str, tuple[list[Record], list[Problem]]] = field(default_factory=dict)
    _parsed: set[str] = field(default_factory=set)

    def listed(self, split: str) -> list[Record]:
        """A split's photos and their label files, perhaps without boxes yet."""
        if split not in self._listed:
            problems: list[Problem] = []
            self._listed[split] = self.splits[split](problems), problems
        return self._listed[split][0]

    def readable_splits(self) -> Iterator[str]:
        """The error of any other split waits until that split is wanted."""
        for split in list(self.splits):
            with suppress(InputError, OSError):
                self.listed(split)
            if split in self._listed:
                yield split

    def all_listed(self) -> Iterator[Record]:
        return (record for split in self.readable_splits() for record in self.listed(split))

    def read(self, split: str) -> tuple[list[Record], list[Problem]]:
        """A split's records with their boxes, and the faults that belong to none of them."""
        self.listed(split)
        if self.parse and split not in self._parsed:
            self.parse(*self._listed[split])
            self._parsed.add(split)
        return self._listed[split]

    def labels_in_use(self) -> set[int]:
        records = (record for split in self.readable_splits() for record in self.read(split)[0])
        return {label for record in records for label in record.boxes["label"].tolist()}

    def keep(self, is_wanted: Callable[[Record], bool]) -> None:
        """Drops the other records, and the splits that this leaves empty."""
        for split in self.readable_splits():
            if records := self.listed(split):
                records[:] = filter(is_wanted, records)
                if not records:
                    del self.splits[split]
