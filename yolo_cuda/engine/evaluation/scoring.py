"""Scores a model on a dataset, through the same `Detector` that users run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from yolo_cuda.data.dataset import Dataset, Split
from yolo_cuda.engine.detection.detector import Detector
from yolo_cuda.engine.evaluation.metrics import coco_results, image_ids, score
from yolo_cuda.models import Network
from yolo_cuda.models.architecture import Size
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, refuse_overwriting, replacing
from yolo_cuda.weights import read_checkpoint
from yolo_cuda.weights.store import is_checkpoint

CONF_THRES = 0.001
IOU_THRES = 0.5
MAX_DET = 300


def evaluate(
    model: Network | PathLike,
    data: PathLike,
    split: str | None = None,
    *,
    size: Size | None = None,
    conf_thres: float = CONF_THRES,
    iou_thres: float = IOU_THRES,
    max_det: int = MAX_DET,
    batch: int | None = None,
    device: str | torch.device | None = None,
    precision: str | torch.dtype | None = None,
    cfg: PathLike | None = None,
    names: PathLike | Sequence[str] | None = None,
    json_file: PathLike | None = None,
    results_file: PathLike | None = None,
    skip_broken: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """COCO's "AP", "AP50", "AP75" and more, with "per_class" figures, for a model or the weights at a path.

    `json_file` receives what is returned, and `results_file` the detections in COCO's result format.
    """
    options: dict[str, Any] = {"max_det": max_det, "precision": precision, "batch_size": batch}
    detector = Detector(model, size, conf_thres, iou_thres, device, multi_label=True, cfg=cfg, names=names, **options)
    display = Display(quiet)
    with display.checking() as advance:
        dataset = Dataset(data, advance)
        photos = _read_split(dataset, split, model)
    display.settle_problems(dataset, skip_broken)
    if not photos.to_find().any():
        raise InputError(f"{data}: the {len(photos)} photos of {photos.name} hold no box to find")
    inputs = [*dataset.files_read(), *(path for path in (model, cfg, names) if isinstance(path, str | Path))]
    for path in filter(None, (json_file, results_file)):
        refuse_overwriting(Path(path), inputs)

    labels = match_classes(detector.names, dataset.names, photos, data)
    detector.classes = None if min(labels) >= 0 else [theirs for theirs, ours in enumerate(labels) if ours >= 0]
    detections = detect_split(detector, photos, range(len(photos)), display)
    detections[:, 6] = np.array(labels)[detections[:, 6].astype(int)]
    report = {"split": photos.name, "images": len(photos), **score(photos, dataset.names, detections).to_dict()}
    if json_file:
        _write_json(json_file, report, indent=2)
    if results_file:
        _write_json(results_file, coco_results(detections, image_ids(photos), dataset.category_ids))
    return report


def scoring_detector(model: Network | PathLike, device: torch.device, precision: torch.dtype | None = None) -> Detector:
    """A detector as `evaluate` makes it by default."""
    return Detector(model, None, CONF_THRES, IOU_THRES, device, max_det=MAX_DET, multi_label=True, precision=precision)


def detect_split(detector: Detector, split: Split, indices: range, display: Display) -> np.ndarray:
    """The detections in some of a split's photos, as rows for `metrics`."""
    rows = [np.empty((0, 7))]
    with display.bar() as update:
        results = detector.stream([split.photos[index] for index in indices])
        for index, found in zip(indices, results, strict=True):
            columns = (found.boxes.numpy(), found.scores.numpy(), found.labels.numpy())
            rows.append(np.column_stack([np.full(len(found), index, float), *columns]))
            update("scoring", len(rows) - 1, len(indices))
    return np.concatenate(rows)


def match_classes(model_names: list[str], names: list[str], split: Split, data: PathLike) -> list[int]:
    """For each class of the model, the dataset's label for it, or -1.

    Classes go by name. They go by number where one side has no names, or where the lists are the same but for some
    spellings, as Darknet's "motorbike" is COCO's "motorcycle".
    """
    used = np.unique(split.boxes["label"]).tolist()
    by_number = [label if label < len(names) else -1 for label in range(len(model_names))]
    if model_names == names:
        return by_number
    labels = {name: label for label, name in enumerate(names)} | {names[label]: label for label in used}
    by_name = [labels.get(name, -1) for name in model_names]
    if not (missing := sorted({*used} - {*by_name})):
        return by_name
    is_numbered = any(each == [*map(str, range(len(each)))] for each in (model_names, names))
    shared = [ours == theirs for theirs, ours in enumerate(by_name) if ours >= 0]
    is_respelled = len(model_names) == len(names) and 2 * len(shared) > len(names) and all(shared)
    if (is_numbered or is_respelled) and used[-1] < len(model_names):
        return by_number
    known = ", ".join(model_names[:10]) + (", ..." if len(model_names) > 10 else "")
    raise InputError(f"{data}: the model has no class {names[missing[0]]!r}; its classes are {known}")


def _read_split(dataset: Dataset, name: str | None, model: Network | PathLike) -> Split:
    """By default, the photos that the model has not seen: those held out in its training, else val, else all."""
    if name in ("val", "held-out") and name not in dataset.splits and dataset.holds_out:
        return dataset.read_for_training("val")
    if name is not None:
        return dataset.read(name)
    if dataset.holds_out and _may_have_learnt_from(dataset, model):
        return dataset.read_for_training("val")
    return dataset.read(next((each for each in ("val", "test") if each in dataset.splits), dataset.splits[0]))


def _may_have_learnt_from(dataset: Dataset, model: Network | PathLike) -> bool:
    """A checkpoint says what it was trained on. A model in memory does not, so the splits' names have to."""
    if isinstance(model, Network):
        return not {*dataset.splits} <= {"val", "test"}
    marks = read_checkpoint(model, extra_tensors=False).metadata.get("trained_on") if is_checkpoint(Path(model)) else []
    return isinstance(marks, list) and dataset.has_any(marks)


def _write_json(path: PathLike, content: Any, indent: int | None = None) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n")
