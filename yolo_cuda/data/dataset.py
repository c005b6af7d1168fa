"""A dataset after reading and checking: the same few arrays whatever its format."""

import hashlib
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from yolo_cuda.data.formats import open_listing
from yolo_cuda.data.formats.folders import UNSPLIT, split_of, stem_key
from yolo_cuda.data.records import BOX, Problem, Record
from yolo_cuda.data.scan import PhotoFacts, boxes_in_pixels, inspect_photos
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.utils.text import plain

HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT = 2_000
_MARKS = 16


@dataclass
class Split:
    """Sound photos with their boxes as labelled: unclipped, in pixels of the upright photo."""

    name: str
    photos: list[Path]
    sizes: np.ndarray  # [N, 2] of width, height
    is_plain_jpeg: np.ndarray  # [N]
    image_ids: list[int | str | None]
    boxes: np.ndarray  # [M] of BOX, photo after photo
    starts: np.ndarray  # [N + 1], positions in `boxes`

    def __len__(self) -> int:
        return len(self.photos)

    def boxes_of(self, index: int) -> np.ndarray:
        return self.boxes[self.starts[index] : self.starts[index + 1]]

    def owners(self) -> np.ndarray:
        """For each box, its photo's index."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def to_find(self) -> np.ndarray:
        """For each box, whether a detector is at fault for missing it."""
        return ~(self.boxes["crowd"] | self.boxes["difficult"])

    def training_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """`[M, 5]` rows of x1, y1, x2, y2 (clipped, as fractions) and class, and their photos' indices."""
        owners = self.owners()
        corners = (self.boxes["xyxy"] / np.tile(self.sizes[owners], 2)).clip(0, 1)
        keep = ~self.boxes["crowd"] & (corners[:, 2:] > corners[:, :2]).all(axis=1)
        return np.column_stack([corners, self.boxes["label"]])[keep].astype(np.float32), owners[keep]

    def fingerprint(self) -> str:
        """Changes with the photos' names, sizes and labels, but not when the dataset moves."""
        digest = hashlib.sha256(b"/".join(map(_name_bytes, self.photos)))
        for array in (self.sizes, self.starts, *(self.boxes[key] for key in ("xyxy", "label", "crowd"))):
            digest.update(array.tobytes())
        return digest.hexdigest()

    def marks(self) -> list[str]:
        """Hashes of a few of the photos, by which `Dataset.has_any` knows them again."""
        return [_mark(photo) for photo in self.photos[:: max(1, len(self) // _MARKS)]]


class Dataset:
    """Knows a dataset's splits at once, and reads one when asked. Faults gather in `problems`."""

    def __init__(self, path: PathLike, advance: Callable[[str, int, int], None] = lambda *_: None) -> None:
        """`advance` hears a split's name, how many of its photos are checked, and how many there are."""
        self._advance = advance
        self.path = Path(path)
        self.problems: list[Problem] = []
        self._listing = open_listing(self.path)
        self._records: dict[str, list[Record]] = {}
        self._seen_labels = 0
        readers = self._listing.splits
        pool = next((name for name in ("train", "trainval", UNSPLIT) if name in readers), None)
        is_single_file = self.path.is_file() and self.format != "YOLO"  # given by name, so meant whatever it is called
        self._pool = next(iter(readers)) if is_single_file else pool

    @property
    def format(self) -> str:
        return self._listing.format

    @property
    def splits(self) -> list[str]:
        """The splits on disk."""
        order = {"train": 0, "val": 1, "test": 2}
        return sorted(self._listing.splits, key=lambda name: order.get(name, len(order)))

    @property
    def names(self) -> list[str]:
        """The classes of the splits read so far. Without names on disk they are "0", "1" and so on."""
        if self._listing.names is None:
            return [str(label) for label in range(self._seen_labels)]
        return self._listing.names

    @property
    def category_ids(self) -> list[int | str]:
        return self._listing.category_ids or list(range(len(self.names)))

    @property
    def holds_out(self) -> bool:
        """Whether training has to take its validation photos from the training photos."""
        return self._pool is not None and (self._pool == "val" or "val" not in self._listing.splits)

    def read(self, name: str) -> Split:
        """A split on disk, without its broken photos."""
        name = name if name in self._listing.splits else split_of(name) or name
        if name not in self._listing.splits:
            raise InputError(f"{self.path}: there is no split {name!r}, only {', '.join(self.splits)}")
        return self._checked(name, self._records_of(name))

    def read_for_training(self, name: str) -> Split:
        """The "train" or "val" photos as training uses them."""
        if self._pool is None:
            raise InputError(f"{self.path}: there is no split to train on, only {', '.join(self.splits)}")
        if UNSPLIT in self.splits and self._pool != UNSPLIT and name == "train":
            unused = f"the photos outside {', '.join(each for each in self.splits if each != UNSPLIT)} are not used"
            self.problems.append(Problem(f"{self.path}: {unused}", is_error=False))
        if self.holds_out:
            records = _hold_out(self._records_of(self._pool))[name == "val"]
            name = "held-out" if name == "val" else name
        elif name == "val":
            records = self._records_of("val")
        else:
            records = self._without_val(self._records_of(self._pool))
        return self._checked(name, records)

    def has_any(self, marks: list[Any]) -> bool:
        """Whether any of the marked photos is among those that training would use."""
        records = self._records_of(self._pool) if self._pool else []
        return any(_mark(record.photo) in marks for record in records if record.photo.is_file())

    def files_read(self) -> set[Path]:
        records = (record for records in self._records.values() for record in records)
        return {self.path, *(path for record in records for path in (record.photo, record.source))}

    def messages(self, errors: bool) -> list[str]:
        """The errors or the warnings so far, each once, though splits may share photos."""
        return list(dict.fromkeys(plain(problem.message) for problem in self.problems if problem.is_error == errors))

    def raise_errors(self) -> None:
        if errors := self.messages(errors=True):
            others = f" (and {len(errors) - 1:,} more; `yolo-cuda check` lists them all)" if len(errors) > 1 else ""
            raise InputError(errors[0] + others)

    def note_overlap(self, first: Split, second: Split) -> None:
        shared = sorted({*map(_place, first.photos)} & {*map(_place, second.photos)})
        if shared:
            cause = f"one of {len(shared):,} photos in both {first.name} and {second.name}, so AP there is too high"
            self.problems.append(Problem(f"{shared[0]}: {cause}", is_error=False))

    def _without_val(self, records: list[Record]) -> list[Record]:
        """Photos in both splits are only validated on. If that is all of them, the user means to overfit."""
        val = {_place(record.photo) for record in self._records_of("val")}
        rest = [record for record in records if _place(record.photo) not in val]
        if 0 < len(rest) < len(records):
            cause = f"{len(records) - len(rest):,} photos of {self._pool} are also in val, so they are not trained on"
            self.problems.append(Problem(f"{self.path}: {cause}", is_error=False))
        return rest or records

    def _records_of(self, name: str) -> list[Record]:
        if name not in self._records:
            self._records[name] = self._listing.splits[name](self.problems)
        return self._records[name]

    def _checked(self, name: str, records: list[Record]) -> Split:
        photos = [record.photo for record in records]
        facts = inspect_photos(photos, usable_cores(), lambda done: self._advance(name, done, len(records)))
        sound = []
        for photo, record in zip(facts, records, strict=True):
            problems = [Problem(message) for message in record.errors]
            if isinstance(photo, PhotoFacts):
                boxes = boxes_in_pixels(record, photo, problems)
                if not any(problem.is_error for problem in problems):
                    sound.append((record, photo, boxes))
            elif not (record.errors and record.photo == record.source):  # its reader has said that there is no photo
                problems.append(Problem(record.blame(photo)))
            self.problems += problems
        split = _pack(name, sound)
        self._seen_labels = max(self._seen_labels, int(split.boxes["label"].max(initial=-1)) + 1)
        return split


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _place(photo: Path) -> str:
    return os.path.normpath(photo.absolute())


def _name_bytes(photo: Path) -> bytes:
    return stem_key(photo.name).encode(errors="backslashreplace")


def _mark(photo: Path) -> str:
    return hashlib.sha256(b"%d/%b" % (photo.stat().st_size, _name_bytes(photo))).hexdigest()[:16]


def _hold_out(records: list[Record]) -> tuple[list[Record], list[Record]]:
    """Training and validation records. A hash of the file name decides, so every run and machine agrees."""
    held: set[Path] = set()
    fraction = min(HELD_OUT_FRACTION, MAX_HELD_OUT / max(len(records), 1))
    for has_boxes in (True, False):  # apart, or a set of mostly background might hold out no box
        photos = dict.fromkeys(record.photo for record in records if bool(len(record.boxes)) == has_boxes)
        count = max(round(fraction * len(photos)), has_boxes and len(photos) > 1)
        held.update(sorted(photos, key=lambda photo: hashlib.sha256(_name_bytes(photo)).digest())[:count])
    return [each for each in records if each.photo not in held], [each for each in records if each.photo in held]


def _pack(name: str, sound: Iterable[tuple[Record, PhotoFacts, np.ndarray]]) -> Split:
    records, photos, boxes = list(zip(*sound, strict=True)) or ((), (), ())
    return Split(
        name,
        [record.photo for record in records],
        np.array([photo[:2] for photo in photos], np.int64).reshape(-1, 2),
        np.array([photo.is_plain_jpeg for photo in photos], bool),
        [record.image_id for record in records],
        np.frombuffer(b"".join(rows.tobytes() for rows in boxes), BOX),  # concatenate is slow on structured arrays
        np.cumsum([0, *map(len, boxes)]),
    )
