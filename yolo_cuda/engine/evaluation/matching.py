"""Which true box each detection found. Detections are the `[D, 7]` rows of `metrics`."""

import numpy as np

from yolo_cuda.data.split import Split

MIN_IOU = 0.5
NO_BOX = -1


def match_detections(split: Split, detections: np.ndarray, free: np.ndarray | None = None) -> np.ndarray:
    """For each detection, a position in `split.boxes` or NO_BOX, by COCO's rule at IoU 0.5.

    Better detections choose first, so the matches above a confidence do not depend on those below it.

    Args:
        split: The true boxes.
        detections: Rows in any order.
        free: A mask over `split.boxes`. If given, only these boxes can be taken, but by a detection of any class.
    """
    matches = np.full(len(detections), NO_BOX)
    order = np.lexsort((-detections[:, 5], detections[:, 0]))
    ends = np.searchsorted(detections[order, 0], np.arange(len(split) + 1))
    to_find = split.to_find()
    for photo in np.flatnonzero((np.diff(ends) > 0) & (np.diff(split.starts) > 0)):
        rows, span = order[ends[photo] : ends[photo + 1]], slice(*split.starts[photo : photo + 2])
        boxes = split.boxes[span]
        overlaps = _overlaps(detections[rows, 1:5], boxes)
        allowed = detections[rows, 6:] == boxes["label"] if free is None else free[span]
        # An ordinary box comes before a crowd or a difficult object, whatever the overlaps.
        preference = np.where(allowed & (overlaps >= MIN_IOU), overlaps + to_find[span], 0)
        for row in np.flatnonzero(preference.any(axis=1)):
            if preference[row, box := preference[row].argmax()]:
                matches[rows[row]] = span.start + box
                if not boxes["crowd"][box]:
                    preference[:, box] = 0
    return matches


def _overlaps(found: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """`[found, boxes]` of IoU. With a crowd, it is the share of the detection that lies inside."""
    first, second = found.T[:, :, None], boxes["xyxy"].T[:, None, :]
    shared = (np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2])).clip(0).prod(axis=0)
    own, other = ((each[2:] - each[:2]).prod(axis=0) for each in (first, second))
    union = np.where(boxes["crowd"], own, own + other - shared)
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0)
