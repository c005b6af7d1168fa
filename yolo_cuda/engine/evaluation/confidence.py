"""Precision, recall and F1 as the confidence threshold moves."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from yolo_cuda.data.split import Split
from yolo_cuda.engine.evaluation.matching import NO_BOX

CONFIDENCES = np.arange(1000) / 1000


class Rates(NamedTuple):
    """One value for each threshold. Without detections, precision is 0."""

    precision: np.ndarray
    recall: np.ndarray
    f1: np.ndarray


@dataclass(frozen=True)
class Tally:
    """The scores of the right and the wrong detections, and how many boxes there were to find."""

    hits: np.ndarray
    false_alarms: np.ndarray
    boxes: int

    @classmethod
    def of(cls, split: Split, scores: np.ndarray, matches: np.ndarray, boxes: int) -> Self:
        """A detection of a crowd or a difficult object counts neither way."""
        matched = matches != NO_BOX
        taken = split.boxes[matches[matched]]
        return cls(scores[matched][~(taken["crowd"] | taken["difficult"])], scores[~matched], boxes)

    def rates(self, thresholds: np.ndarray = CONFIDENCES) -> Rates:
        hits, false_alarms = (_count_above(scores, thresholds) for scores in (self.hits, self.false_alarms))
        kept = hits + false_alarms
        return Rates(hits / kept.clip(1), hits / max(self.boxes, 1), 2 * hits / (kept + self.boxes).clip(1))

    def best_confidence(self, lowest: float) -> float:
        """The threshold, from `lowest` up, with the highest F1. Of several in a row, the middle one is the safest."""
        thresholds = np.r_[lowest, CONFIDENCES[lowest < CONFIDENCES]]
        f1 = self.rates(thresholds).f1
        first = int(f1.argmax())
        equals = int(np.r_[f1[first:] == f1[first], False].argmin())
        return float(thresholds[first + equals // 2])


def is_above(scores: np.ndarray, threshold: float) -> np.ndarray:
    """Compares in float32, as `postprocess` does."""
    return scores.astype(np.float32) > np.float32(threshold)


def _count_above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    return len(scores) - np.searchsorted(np.sort(scores.astype(np.float32)), thresholds.astype(np.float32), "right")
