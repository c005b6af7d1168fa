"""What `check` and `convert` print."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from yolo_cuda.reports.tables import print_table
from yolo_cuda.utils.text import plain

if TYPE_CHECKING:
    from yolo_cuda.data.split import Split
    from yolo_cuda.engine.diagnostics.survey import Survey


def print_survey(survey: "Survey") -> None:
    names = [split.name for split in survey.splits]
    rows = (
        (f"{each.path} ({each.format})", *(each.photos.get(name, 0) for name in names), each.left_out)
        for each in survey.origins
    )
    print_table(("photos from", *names, "left out by its lists"), rows)
    print()
    print_counts(f"{survey.format} labels", survey.splits, survey.names)
    if survey.for_training:
        train, val = survey.for_training
        print(f"train uses {len(train):,} photos for training and {len(val):,} for validation ({plain(val.name)})")
    for kind, messages in (("warning", survey.warnings), ("error", survey.errors)):
        for message in messages:
            print(f"{kind}: {plain(message)}")
    print(f"errors: {len(survey.errors):,}, warnings: {len(survey.warnings):,}")
    if survey.pictures:
        print(f"samples with their boxes: {', '.join(map(plain, survey.pictures))}")


def print_counts(title: str, splits: "Sequence[Split]", names: Sequence[str] = ()) -> None:
    import numpy as np

    counts = [np.bincount(split.boxes["label"], minlength=len(names)) for split in splits]
    rows = [
        ("sound photos", *map(len, splits)),
        ("without boxes", *((np.diff(split.starts) == 0).sum() for split in splits)),
        ("boxes", *(len(split.boxes) for split in splits)),
        *((f"  {label} {name}", *(each[label] for each in counts)) for label, name in enumerate(names)),
    ]
    print_table((title, *(split.name for split in splits)), rows)
