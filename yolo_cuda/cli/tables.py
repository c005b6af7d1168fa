"""The table of scores that `eval`, `train` and `demo` end with."""

from typing import Any

from yolo_cuda.reports.tables import print_table
from yolo_cuda.utils.text import plain


def print_metrics(metrics: dict[str, Any]) -> None:
    classes, header = metrics["per_class"], ("name", "boxes", "AP", "AP50", "AP75", "precision", "recall", "F1")
    overall = metrics | {"name": "all", "boxes": sum(each["boxes"] for each in classes)}
    print(f"{metrics['images']:,} photos of the split {plain(metrics['split'])}")
    print_table(("class", *header[1:]), ([row[key] for key in header] for row in (*classes, overall)))
    print(f"precision, recall and F1 are at IoU 0.5 and the best confidence: --conf {metrics['best_conf']:g}")
