"""COCO's result format, and its average precision as faster-coco-eval computes it."""

from typing import Any, NamedTuple

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from yolo_cuda.data.split import Split

AT_50, AT_75 = 0, 5  # among the IoU thresholds 0.5, 0.55, ... 0.95


class AveragePrecision(NamedTuple):
    """The figures of one class. They are -1 for an area without boxes."""

    by_area: np.ndarray  # [IoU threshold, area: all, small, medium, large]
    recall: np.ndarray  # [IoU threshold]
    curve: np.ndarray  # [101]: precision at IoU 0.5, for recall from 0 to 1


def average_precision(boxes: np.ndarray, owners: np.ndarray, detections: np.ndarray) -> AveragePrecision:
    """Scores one class. The library keeps a table of photos by classes, so it gets only the photos that matter here.

    Args:
        boxes: The class's true boxes, as a `BOX` array.
        owners: The photo of each box.
        detections: The class's rows. Of equal scores, the one with the lower photo number comes first.
    """
    xywh = _xywh(boxes["xyxy"])
    area = np.where(np.isnan(boxes["area"]), xywh[:, 2] * xywh[:, 3], boxes["area"])
    area[boxes["difficult"]] = -1  # outside every area range: neither a miss nor, if found, a false alarm
    truth = {"image_id": owners, "bbox": xywh, "area": area, "iscrowd": boxes["crowd"].astype(int)}
    photos, xywh, scores = _as_written(detections)
    found = {"image_id": photos, "bbox": xywh, "area": xywh[:, 2] * xywh[:, 3], "score": scores}
    images = np.union1d(owners, photos).tolist()
    evaluation = COCOeval_faster(_one_class(truth, images), _one_class(found, images), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    precision, recall = evaluation.eval["precision"][:, :, 0, :, -1], evaluation.eval["recall"][:, 0, 0, -1]
    return AveragePrecision(precision.mean(axis=1), recall.copy(), precision[AT_50, :, 0].copy())


def image_ids(split: Split) -> list[Any]:
    """COCO's ids where the labels have them. Else the photos' stems, as numbers if all are, or else their paths."""
    stems = [photo.stem for photo in split.photos]
    numbers = [int(stem) if stem.isdecimal() else None for stem in stems]
    choices: list[list[Any]] = [split.image_ids, numbers, stems]
    unique = (ids for ids in choices if None not in ids and len(set(ids)) == len(ids))
    return next(unique, list(map(str, split.photos)))


def coco_results(detections: np.ndarray, images: list[Any], categories: list[Any]) -> list[dict[str, Any]]:
    """COCO's result format. `images` and `categories` hold the id of each photo and label."""
    columns = (*_as_written(detections), detections[:, 6].astype(int))
    return [
        {"image_id": images[photo], "category_id": categories[label], "bbox": box, "score": score}
        for photo, box, score, label in zip(*(column.tolist() for column in columns), strict=True)
    ]


def _as_written(detections: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Photos, boxes and scores. The rounded values are also those scored, so other tools get the same figures."""
    return detections[:, 0].astype(int), _xywh(detections[:, 1:5]).round(3), detections[:, 5].round(6)


def _one_class(columns: dict[str, np.ndarray], images: list[int]) -> COCO:
    rows = zip(*(column.tolist() for column in columns.values()), strict=True)
    annotations = [
        {"id": number, "category_id": 0, "iscrowd": 0, **dict(zip(columns, row, strict=True))}
        for number, row in enumerate(rows, 1)
    ]
    return COCO({"images": [{"id": image} for image in images], "categories": [{"id": 0}], "annotations": annotations})


def _xywh(corners: np.ndarray) -> np.ndarray:
    return np.hstack([corners[:, :2], corners[:, 2:] - corners[:, :2]])
