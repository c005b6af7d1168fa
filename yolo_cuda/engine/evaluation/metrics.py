"""A split's figures: COCO's average precision, and precision, recall and F1 at the best confidence.

Detections are `[D, 7]` rows of photo index, x1, y1, x2, y2, score and the dataset's label.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from yolo_cuda.data.split import Split
from yolo_cuda.engine.evaluation.coco import AT_50, AT_75, AveragePrecision, average_precision, image_ids
from yolo_cuda.engine.evaluation.confidence import Tally
from yolo_cuda.engine.evaluation.matching import match_detections


class ClassScores(NamedTuple):
    label: int
    name: str
    ap: AveragePrecision
    tally: Tally


@dataclass(frozen=True)
class Scores:
    classes: list[ClassScores]  # those that have boxes to find
    tally: Tally  # of all classes together
    best_conf: float
    matches: np.ndarray  # as from `match_detections`

    def to_dict(self) -> dict[str, Any]:
        """Where there is nothing to find, a figure is None."""
        ap = np.array([each.ap.by_area for each in self.classes]).reshape(-1, 10, 4)
        sizes = {f"AP_{size}": _mean(ap[..., area]) for area, size in enumerate(("small", "medium", "large"), 1)}
        classes = [
            {"name": name, "boxes": tally.boxes, **_by_threshold(own.by_area[:, 0]), **self._at_best_conf(tally)}
            for _, name, own, tally in self.classes
        ]
        return {
            **_by_threshold(ap[..., 0].T),
            **sizes,
            "AR100": _mean(np.array([each.ap.recall for each in self.classes])),
            **self._at_best_conf(self.tally),
            "best_conf": self.best_conf,
            "per_class": classes,
        }

    def _at_best_conf(self, tally: Tally) -> dict[str, float]:
        precision, recall, f1 = (rate.item() for rate in tally.rates(np.array([self.best_conf])))
        return {"precision": precision, "recall": recall, "F1": f1}


def score(split: Split, names: list[str], detections: np.ndarray, conf_thres: float = 0.001) -> Scores:
    """Scores detections against a split's boxes.

    Args:
        split: The photos and their true boxes.
        names: The dataset's classes.
        detections: `[D, 7]` rows.
        conf_thres: The threshold that the detections were found with. Nothing is known of lower ones.
    """
    matches = match_detections(split, detections)
    labels, counts = np.unique(split.boxes["label"][split.to_find()], return_counts=True)
    ranks = _id_ranks(split)
    owners = ranks[split.owners()]
    classes = []
    members = (_positions(split.boxes["label"], labels), _positions(detections[:, 6], labels))
    for label, count, boxes, rows in zip(labels.tolist(), counts.tolist(), *members, strict=True):
        found = detections[rows]
        found[:, 0] = ranks[found[:, 0].astype(int)]
        ap = average_precision(split.boxes[boxes], owners[boxes], found)
        classes.append(ClassScores(label, names[label], ap, Tally.of(split, found[:, 5], matches[rows], count)))
    tally = Tally.of(split, detections[:, 5], matches, int(counts.sum()))
    return Scores(classes, tally, tally.best_confidence(conf_thres), matches)


def _id_ranks(split: Split) -> np.ndarray:
    """Each photo's place in the order of image ids, in which COCO takes equal scores."""
    ids = image_ids(split)
    return np.argsort(sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index])))


def _positions(values: np.ndarray, wanted: np.ndarray) -> list[np.ndarray]:
    """Where in `values` each of `wanted` occurs, in order."""
    order = np.argsort(values, kind="stable")
    starts, ends = np.searchsorted(values[order], [wanted, wanted + 1])
    return [order[start:end] for start, end in zip(starts, ends, strict=True)]


def _by_threshold(ap: np.ndarray) -> dict[str, float | None]:
    return {"AP": _mean(ap), "AP50": _mean(ap[AT_50]), "AP75": _mean(ap[AT_75])}


def _mean(values: np.ndarray) -> float | None:
    known = values[values > -1]
    return float(known.mean()) if known.size else None
