"""The table of scores that `eval`, `train` and `demo` end with."""

from typing import TYPE_CHECKING, Any

from yolo_cuda.reports.tables import print_table
from yolo_cuda.utils.text import plain

if TYPE_CHECKING:
    from yolo_cuda.engine.diagnostics.survey import Survey


def print_metrics(metrics: dict[str, Any]) -> None:
    classes, header = metrics["per_class"], ("name", "boxes", "AP", "AP50", "AP75", "precision", "recall", "F1")
    overall = metrics | {"name": "all", "boxes": sum(each["boxes"] for each in classes)}
    print(f"{metrics['images']:,} photos of the split {plain(metrics['split'])}")
    print_table(("class", *header[1:]), ([row[key] for key in header] for row in (*classes, overall)))
    print(f"precision, recall and F1 are at IoU 0.5 and the best confidence: --conf {metrics['best_conf']:g}")


def print_survey(survey: "Survey") -> None:
    import numpy as np

    splits = survey.splits
    counts = [np.bincount(split.boxes["label"], minlength=len(survey.names)) for split in splits]
    rows = [
        ("sound photos", *map(len, splits)),
        ("without boxes", *((np.diff(split.starts) == 0).sum() for split in splits)),
        ("boxes", *(len(split.boxes) for split in splits)),
        *((f"  {label} {name}", *(each[label] for each in counts)) for label, name in enumerate(survey.names)),
    ]
    print_table((f"{survey.format} labels", *(split.name for split in splits)), rows)
    for kind, messages in (("warning", survey.warnings), ("error", survey.errors)):
        for message in messages:
            print(f"{kind}: {plain(message)}")
    print(f"errors: {len(survey.errors):,}, warnings: {len(survey.warnings):,}")
    if survey.pictures:
        print(f"samples with their boxes: {', '.join(map(plain, survey.pictures))}")
