"""Reads datasets as training does, and writes them again."""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import count
from pathlib import Path

from yolo_cuda.data.dataset import Dataset, Paths
from yolo_cuda.data.formats.splits import UNSPLIT
from yolo_cuda.data.records import Record, counted, warning
from yolo_cuda.data.split import Split
from yolo_cuda.data.writers.coco import write_coco
from yolo_cuda.data.writers.voc import write_voc
from yolo_cuda.data.writers.yolo import write_yolo
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError

FORMATS = ("yolo", "voc", "coco")


def convert(data: Paths, to: str, out: Path, yolo_rows: str | None = None, skip_broken: bool = False) -> list[Split]:
    """Writes datasets as one. The folder appears only once it is whole.

    Args:
        data: As for `Dataset`.
        to: "yolo", "voc" or "coco".
        out: A new or empty folder.
        yolo_rows: As for `Dataset`.
        skip_broken: Names and leaves out broken photos, instead of raising `InputError`.

    Returns:
        The splits as they were written, with the paths of the original photos.
    """
    if to not in FORMATS:
        raise InputError(f"--to must be one of {', '.join(FORMATS)}, got {to!r}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: it is not an empty folder; name a new one")
    display = Display()
    with display.checking() as advance:
        dataset = Dataset(data, advance, yolo_rows=yolo_rows)
        splits = [dataset.scanner.checked(name, records) for name, records in _arrange(dataset).items()]
    splits = [split for split in splits if len(split)]
    if to == "yolo":
        _note_lost_flags(dataset, splits)
    display.settle_problems(dataset, skip_broken)
    if not any(len(split.boxes) for split in splits):
        raise InputError(f"{dataset}: there is no box to write")
    is_coco = any(source.category_ids for source in dataset.catalog.sources)
    writers: dict[str, Callable[..., None]] = {
        "yolo": write_yolo,
        "voc": write_voc,
        "coco": partial(write_coco, category_ids=dataset.category_ids if is_coco else None),
    }
    done, total = count(1), sum(map(len, splits))
    # An empty folder stays, as it may be a mount or someone's working folder.
    beside = out if out.exists() else out.absolute().parent
    beside.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=beside) as scratch, display.bar() as update:
        folder = Path(scratch, "dataset")
        writers[to](folder, splits, dataset.names, lambda: update("writing photos", next(done), total))
        out.mkdir(exist_ok=True)
        for entry in list(folder.iterdir()):
            entry.rename(out / entry.name)
    return splits


def _arrange(dataset: Dataset) -> dict[str, list[Record]]:
    """The records for train, val and test, such that training on the result uses the photos as it does here."""
    catalog, roles = dataset.catalog, dataset.roles
    val, test = (catalog.records(catalog.parts_named(name)) for name in ("val", "test"))
    pool = [part for part in roles.pool if part.split not in ("val", "test")]
    train, in_val = [], {record.photo for record in val}
    held = dataset.division.held_out(None) if val and pool else set()  # without val, the result holds out by itself
    for part in pool:
        for record in catalog.records([part]):
            if record.photo in held:
                val.append(record)
            elif part.split == "train" or record.photo not in in_val:
                train.append(record)
    if leaks := _leaks_that_merging_hides(dataset, val):
        cause = f"{counted(len(leaks), 'photo')} of train with a copy in another dataset's val or test"
        dataset.problems.append(warning(f"{dataset}: test gets {cause}"))
        test += [record for record in train if record.photo in leaks]
        train = [record for record in train if record.photo not in leaks]
    for part, records in dataset.division.unused().items():
        cause = f"{counted(len(records), 'photo')} that only {part.split} lists, and that training does not use"
        dataset.problems.append(warning(f"{part.source.path}: test gets {cause}"))
        test += records
    is_unsplit = not (val or test or any(part.split in ("train", "trainval") for part in pool))
    return {UNSPLIT if is_unsplit else "train": train, "val": val, "test": test}


def _leaks_that_merging_hides(dataset: Dataset, val: list[Record]) -> set[Path]:
    """Within one dataset, only a file that is identical to one of val is kept out of training."""
    if len(dataset.catalog.sources) == 1 or not (leaks := dataset.division.leaks()):
        return set()
    ids = dataset.scanner.ids([*val, *dataset.catalog.records(dataset.roles.pool)])
    in_val = {ids[record.photo] for record in val}
    return {photo for photo in leaks if ids[photo] not in in_val}


def _note_lost_flags(dataset: Dataset, splits: list[Split]) -> None:
    for flag, outcome in (("crowd", "left out"), ("difficult", "written as ordinary boxes")):
        if lost := sum(int(split.boxes[flag].sum()) for split in splits):
            dataset.problems.append(
                warning(f"{dataset}: YOLO cannot mark boxes as {flag}, so they are {outcome} ({lost:,})")
            )
