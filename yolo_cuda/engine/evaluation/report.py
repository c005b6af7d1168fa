"""The charts, contact sheets and tables that show where a model goes wrong."""

from pathlib import Path

import numpy as np

from yolo_cuda.data.split import Split
from yolo_cuda.engine.evaluation.confidence import Tally
from yolo_cuda.engine.evaluation.metrics import Scores
from yolo_cuda.engine.evaluation.mistakes import find_outcomes
from yolo_cuda.reports.outcomes import Outcomes
from yolo_cuda.reports.plots import (
    MAX_CURVES,
    Curves,
    plot_by_confidence,
    plot_by_recall,
    plot_confusion,
    plot_name,
)

REPORT_FILES = (
    "precision_recall.png",
    "confidence.png",
    "confusion.png",
    "worst_photos.jpg",
    "predictions.jpg",
    "photos.csv",
    "errors.csv",
)


def write_report(folder: Path, split: Split, names: list[str], detections: np.ndarray, scores: Scores) -> None:
    """Writes `REPORT_FILES`, with the errors at the best confidence. `scores` is what `score` made of the others."""
    by_recall, by_confidence, confusion, worst, predictions, photos, errors = (folder / name for name in REPORT_FILES)
    outcomes = Outcomes(find_outcomes(split, detections, scores.matches, scores.best_conf), split.photos, names)
    outcomes.write_photo_table(photos)
    outcomes.write_error_table(errors)
    outcomes.draw_worst(worst)
    outcomes.draw_detections(predictions)
    plot_confusion(confusion, outcomes.rows, names, scores.best_conf)

    total = len(scores.classes)
    commonest = sorted(scores.classes, key=lambda each: -each.tally.boxes)[:MAX_CURVES]
    classes = [_curves(plot_name(each.name, each.label), each.ap.curve, each.tally) for each in commonest]
    name = classes.pop().name if total == 1 else "all classes"
    overall = _curves(name, np.mean([each.ap.curve for each in scores.classes], axis=0), scores.tally)
    plot_by_recall(by_recall, overall, classes, total)
    plot_by_confidence(by_confidence, overall, classes, total, scores.best_conf)


def _curves(name: str, precision_by_recall: np.ndarray, tally: Tally) -> Curves:
    precision, recall, f1 = tally.rates()
    return Curves(name, precision_by_recall, (np.where(recall > 0, precision, np.nan), recall, f1))
