"""What a model got right and wrong at one confidence, box by box."""

import numpy as np

from yolo_cuda.data.split import Split
from yolo_cuda.engine.evaluation.confidence import is_above
from yolo_cuda.engine.evaluation.matching import NO_BOX, match_detections
from yolo_cuda.reports.outcomes import BACKGROUND, OUTCOME


def find_outcomes(split: Split, detections: np.ndarray, matches: np.ndarray, conf_thres: float) -> np.ndarray:
    """An `OUTCOME` row for each box to find and each false alarm, in the order of the photos.

    A false alarm that lies on a missed box makes one row with it: the wrong class.

    Args:
        split: The true boxes.
        detections: `[D, 7]` rows.
        matches: As `match_detections` gives them.
        conf_thres: Only the detections above this count.
    """
    kept = is_above(detections[:, 5], conf_thres)
    detections, matches, to_find = detections[kept], matches[kept], split.to_find()
    missed = to_find.copy()
    missed[matches[matches != NO_BOX]] = False
    unmatched = matches == NO_BOX
    matches[unmatched] = match_detections(split, detections[unmatched], free=missed)
    matched = matches != NO_BOX

    truth = np.zeros(len(split.boxes), OUTCOME)
    truth["photo"], truth["true_label"], truth["true_xyxy"] = split.owners(), split.boxes["label"], split.boxes["xyxy"]
    truth["label"] = BACKGROUND
    _set_detections(truth, matches[matched], detections[matched])
    false_alarms = np.zeros((~matched).sum(), OUTCOME)
    false_alarms["photo"], false_alarms["true_label"] = detections[~matched, 0], BACKGROUND
    _set_detections(false_alarms, slice(None), detections[~matched])
    outcomes = np.concatenate([truth[to_find], false_alarms])
    return outcomes[np.argsort(outcomes["photo"], kind="stable")]


def _set_detections(outcomes: np.ndarray, where: np.ndarray | slice, rows: np.ndarray) -> None:
    outcomes["xyxy"][where], outcomes["score"][where], outcomes["label"][where] = rows[:, 1:5], rows[:, 5], rows[:, 6]
