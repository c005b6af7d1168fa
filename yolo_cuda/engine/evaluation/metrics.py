"""COCO's average precision, computed by faster-coco-eval.

Detections are `[D, 7]` rows of photo index, x1, y1, x2, y2, score and the dataset's label.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from yolo_cuda.data.dataset import Split

_AT_50, _AT_75 = 0, 5  # among the IoU thresholds 0.5, 0.55, ... 0.95


@dataclass(frozen=True)
class Scores:
    """The figures of the classes that have boxes. Where there is nothing to find, a figure is None."""

    names: list[str]
    boxes: list[int]
    precision: np.ndarray  # [IoU threshold, recall, class, area: all, small, medium, large], or -1
    recall: np.ndarray  # [IoU threshold, class], or -1

    @property
    def curves(self) -> np.ndarray:
        """`[class, 101]`: precision at IoU 0.5, for recall from 0 to 1."""
        return self.precision[_AT_50, :, :, 0].T

    def to_dict(self) -> dict[str, Any]:
        overall = self.precision[..., 0]
        sizes = {f"AP_{size}": _mean(self.precision[..., 1 + i]) for i, size in enumerate(("small", "medium", "large"))}
        classes = [
            {"name": name, "boxes": count, **_by_threshold(overall[..., index])}
            for index, (name, count) in enumerate(zip(self.names, self.boxes, strict=True))
        ]
        return {**_by_threshold(overall), **sizes, "AR100": _mean(self.recall), "per_class": classes}


def score(split: Split, names: list[str], detections: np.ndarray) -> Scores:
    labels, counts = np.unique(split.boxes["label"][split.to_find()], return_counts=True)
    # Equal scores are taken in the order of their images' ids, so that order is kept.
    ids = image_ids(split)
    order = sorted(range(len(ids)), key=lambda index: (isinstance(ids[index], str), ids[index]))
    ranks = np.argsort(order).tolist()

    found = coco_results(detections[np.isin(detections[:, 6], labels)], ranks, list(range(len(names))))
    for result in found:
        result["area"], result["iscrowd"] = result["bbox"][2] * result["bbox"][3], 0
    evaluation = COCOeval_faster(*(_coco(each, ranks, labels) for each in (_truth(split, ranks), found)), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    precision, recall = evaluation.eval["precision"][..., -1], evaluation.eval["recall"][..., 0, -1]
    return Scores([names[label] for label in labels], counts.tolist(), precision, recall)


def image_ids(split: Split) -> list[Any]:
    """COCO's ids where the labels have them. Else the photos' stems, as numbers if all are, or else their paths."""
    stems = [photo.stem for photo in split.photos]
    numbers = [int(stem) if stem.isdecimal() else None for stem in stems]
    choices: list[list[Any]] = [split.image_ids, numbers, stems]
    unique = (ids for ids in choices if None not in ids and len(set(ids)) == len(ids))
    return next(unique, list(map(str, split.photos)))


def coco_results(detections: np.ndarray, images: list[Any], categories: list[Any]) -> list[dict[str, Any]]:
    """COCO's result format. It is also what is scored, so other tools get the same figures from the file."""
    boxes = _xywh(detections[:, 1:5]).round(3).tolist()
    photos, labels = detections[:, [0, 6]].astype(int).T.tolist()
    return [
        {"image_id": images[photo], "category_id": categories[label], "bbox": box, "score": confidence}
        for photo, label, box, confidence in zip(photos, labels, boxes, detections[:, 5].round(6).tolist(), strict=True)
    ]


def _truth(split: Split, images: list[int]) -> list[dict[str, Any]]:
    boxes, xywh = split.boxes, _xywh(split.boxes["xyxy"])
    area = np.where(np.isnan(boxes["area"]), xywh[:, 2] * xywh[:, 3], boxes["area"])
    area[boxes["difficult"]] = -1  # outside every area range: neither a miss nor, if found, a false alarm
    columns = (split.owners(), boxes["label"], xywh, area, boxes["crowd"].astype(int))
    return [
        {"image_id": images[photo], "category_id": label, "bbox": box, "area": size, "iscrowd": crowd}
        for photo, label, box, size, crowd in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _coco(annotations: list[dict[str, Any]], images: list[int], labels: np.ndarray) -> COCO:
    for number, annotation in enumerate(annotations, 1):
        annotation["id"] = number
    categories = [{"id": label} for label in labels.tolist()]
    return COCO({"images": [{"id": image} for image in images], "categories": categories, "annotations": annotations})


def _xywh(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])


def _by_threshold(precision: np.ndarray) -> dict[str, float | None]:
    return {"AP": _mean(precision), "AP50": _mean(precision[_AT_50]), "AP75": _mean(precision[_AT_75])}


def _mean(values: np.ndarray) -> float | None:
    known = values[values > -1]
    return float(known.mean()) if known.size else None
