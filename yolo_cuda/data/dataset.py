"""Labelled photos in any known format, from one path or several."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from yolo_cuda.data.catalog import Catalog
from yolo_cuda.data.division import Division, assign_roles
from yolo_cuda.data.formats.splits import split_of
from yolo_cuda.data.identity import origin_id
from yolo_cuda.data.records import Problem, counted, listed, warning
from yolo_cuda.data.scan import Advance, Scanner
from yolo_cuda.data.seen import SeenPhotos
from yolo_cuda.data.split import Split
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.utils.text import plain

if TYPE_CHECKING:
    import torch

    from yolo_cuda.data.loader import Batch

Paths = PathLike | Sequence[PathLike]


class Dataset:
    """Finds the datasets under some paths, and reads their splits as one when asked.

    Args:
        data: A folder, or a `data.yaml`, Darknet `.data`, COCO `.json`, CVAT `.xml` or list file; or several of these.
        advance: Hears a split's name, how many of its photos are checked, and how many there are.
        yolo_rows: `"box"` or `"polygon"`: what YOLO rows of more than five values are. By default the values tell.

    A photo with an error is not in the splits that are read. `messages` has the errors and warnings met so far.
    """

    def __init__(self, data: Paths, advance: Advance = lambda *_: None, *, yolo_rows: str | None = None) -> None:
        self.paths = [Path(path) for path in ([data] if isinstance(data, str | os.PathLike) else data)]
        self.problems: list[Problem] = []
        self.catalog = Catalog(self.paths, yolo_rows, self.problems)
        self.roles = assign_roles(self.catalog)
        self.scanner = Scanner(self.problems, advance)
        self.division = Division(self.catalog, self.roles, self.scanner, self.problems)
        self._batched: dict[str, Split] = {}

    def __str__(self) -> str:
        return ", ".join(map(str, self.paths))

    @property
    def format(self) -> str:
        """Such as "YOLO" or "Pascal VOC + COCO"."""
        return " + ".join(dict.fromkeys(source.format for source in self.catalog.sources))

    @property
    def splits(self) -> list[str]:
        """The splits on disk. Photos that are in none make the split "all"."""
        return self.catalog.splits

    @property
    def names(self) -> list[str]:
        """The classes. Without names on disk they are "0", "1" and so on."""
        return self.catalog.names

    @property
    def category_ids(self) -> list[int | str]:
        """Each class's id in the COCO files, or else its label."""
        return self.catalog.category_ids

    @property
    def holds_out(self) -> bool:
        """Whether training has to take validation photos from the training photos."""
        return bool(self.roles.divided)

    @property
    def validation_name(self) -> str:
        """What training's validation photos are called in reports."""
        return " + ".join(["val"] * bool(self.roles.val) + ["held-out"] * self.holds_out)

    def read(self, name: str) -> Split:
        """Reads a split as it lies on disk.

        Args:
            name: One of `splits`, or another word for one, such as "valid".

        Returns:
            Its photos and boxes, without the broken photos.
        """
        name = name if name in self.splits else split_of(name) or name
        if name not in self.splits:
            raise InputError(f"{self}: there is no split {name!r}, only {', '.join(self.splits)}")
        return self.scanner.checked(name, self.catalog.records(self.catalog.parts_named(name)))

    def read_for_training(self, name: str, seen: SeenPhotos | None = None) -> Split:
        """Reads photos as training uses them.

        Args:
            name: "train" or "val".
            seen: The record of the starting weights, whose training photos are kept out of validation.

        Returns:
            The photos and boxes, without the broken photos.
        """
        if name == "val":
            return self.scanner.checked(self.validation_name, self.division.val(seen))
        if name != "train":
            raise InputError(f"training uses the splits 'train' and 'val', got {name!r}")
        if not self.catalog.records(self.roles.pool):
            pooled = {part.split for part in self.roles.pool}
            others = ", ".join(split for split in self.splits if split not in pooled)
            raise InputError(f"{self}: there is no split to train on" + (f", only {others}" if others else ""))
        for part, records in self.division.unused().items():
            cause = f"{counted(len(records), 'photo')} that only {part.split} lists, neither trained nor validated on"
            self.problems.append(
                warning(f"{part.source.path}: {cause}: {listed([each.photo.name for each in records])}")
            )
        return self.scanner.checked(name, self.division.train(seen))

    def batches(
        self,
        split: str = "train",
        batch_size: int = 16,
        size: int | tuple[int, int] = 416,
        *,
        augment: bool | None = None,
        shuffle: bool | None = None,
        seed: int | None = None,
        stretch: bool = False,
        device: "str | torch.device" = "cpu",
        skip_broken: bool = False,
    ) -> "Iterator[Batch]":
        """One pass over a split, for a training loop of one's own. Threads decode the photos ahead of the loop.

        Args:
            split: "train" or "val" as training uses them, or another of `splits`.
            batch_size: Photos in a batch. The last batch may have fewer.
            size: The images' side, or (H, W).
            augment: Whether to vary the images as training does. By default only for "train".
            shuffle: Whether to take the photos in a random order. By default only for "train".
            seed: Settles order and augmentation. By default each pass draws one from torch's random numbers.
            stretch: Stretches photos to `size`, instead of letterboxing them.
            device: Where the batches are made.
            skip_broken: Names and leaves out broken photos, instead of raising `InputError`.

        Returns:
            Pairs of float32 RGB images in [0, 1], `[B, 3, H, W]` in channels_last, and `[T, 6]` targets for
            `YoloLoss`: rows of image index, class, cx, cy, w, h.
        """
        import torch

        from yolo_cuda.data.augment_options import DEFAULT_AUGMENTATION
        from yolo_cuda.data.loader import one_pass

        height, width = (size, size) if isinstance(size, int) else size
        if min(batch_size, height, width) < 1:
            raise InputError(f"batch_size and size must be at least 1, got {batch_size} and {size}")
        is_train = split == "train"
        return one_pass(
            self._for_batches(split, skip_broken),
            (height, width),
            batch_size,
            torch.device(device),
            augmentation=DEFAULT_AUGMENTATION if (is_train if augment is None else augment) else None,
            shuffle=is_train if shuffle is None else shuffle,
            seed=int(torch.randint(1 << 62, ())) if seed is None else seed,
            stretch=stretch,
        )

    def _for_batches(self, name: str, skip_broken: bool) -> Split:
        if name not in self._batched:
            split = self.read_for_training(name) if name in ("train", "val") else self.read(name)
            if not skip_broken:
                self.raise_errors()
            for message in self.messages(errors=True):
                warnings.warn(f"left out: {message}", stacklevel=3)
            if first := _first_of(self.messages(errors=False)):
                warnings.warn(first, stacklevel=3)
            self._batched[name] = split
        return self._batched[name]

    def files_read(self) -> set[Path]:
        """The given paths, the files that name classes and splits, and the photos and labels read so far."""
        records = (record for records in self.catalog.records_read.values() for record in records)
        files = (path for record in records for path in (record.photo, record.source))
        return {*self.paths, *self.catalog.claims.files(), *files}

    def messages(self, errors: bool) -> list[str]:
        """What has been found wrong so far.

        Args:
            errors: Whether the errors are wanted, or the warnings.

        Returns:
            One line for each, with the file and the cause.
        """
        problems = (*self.problems, *self.catalog.left_out)
        return list(dict.fromkeys(plain(problem.message) for problem in problems if problem.is_error == errors))

    def raise_errors(self) -> None:
        """Raises `InputError` if there has been an error so far."""
        if first := _first_of(self.messages(errors=True)):
            raise InputError(first)

    def require_boxes(self, train: Split, val: Split) -> None:
        """Raises `InputError` unless there is something to learn and something to validate on."""
        for split, has_boxes in ((train, len(train.training_boxes()[0]) > 0), (val, val.to_find().any())):
            if not has_boxes:
                need = "" if self.roles.val else "; at least two photos need boxes, since one is held out"
                raise InputError(f"{self}: the {len(split)} photos of {split.name} hold no box{need}")

    def note_overlap(self, first: Split, second: Split) -> None:
        """Warns of photos that are in both splits, or have a twin in the other."""
        ids, origins = set(first.photo_ids.tolist()), set(filter(None, map(origin_id, first.photos)))
        photos = dict(zip(second.photos, second.photo_ids.tolist(), strict=True))
        same = [photo for photo, photo_id in photos.items() if photo_id in ids]
        alike = [photo for photo, photo_id in photos.items() if photo_id not in ids and origin_id(photo) in origins]
        if same:
            cause = f"one of {counted(len(same), 'photo')} in both {first.name} and {second.name}"
            self.problems.append(warning(f"{same[0]}: {cause}, so AP there is too high"))
        if alike:
            cause = f"one of {counted(len(alike), 'photo')} of {second.name} with a Roboflow namesake in {first.name}"
            self.problems.append(warning(f"{alike[0]}: {cause}; if they are copies, AP there is too high"))


def _first_of(messages: list[str]) -> str:
    others = f" (and {len(messages) - 1:,} more; `yolo-cuda check` lists them all)" if len(messages) > 1 else ""
    return messages[0] + others if messages else ""
