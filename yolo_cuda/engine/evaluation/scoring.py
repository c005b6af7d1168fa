"""Scores a model on a dataset, through the same `Detector` that users run."""

import json
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from yolo_cuda.common.class_names import match_classes
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.data.dataset import Dataset, Paths
from yolo_cuda.data.selection import choose_photos
from yolo_cuda.data.split import Split
from yolo_cuda.engine.detection.detector import Detector
from yolo_cuda.engine.evaluation.coco import coco_results, image_ids
from yolo_cuda.engine.evaluation.metrics import score
from yolo_cuda.engine.evaluation.photos import SplitPhotos
from yolo_cuda.engine.evaluation.report import REPORT_FILES, write_report
from yolo_cuda.models.architecture import Size
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, is_stream, refuse_overwriting, replacing

CONF_THRES = 0.001
IOU_THRES = 0.5
MAX_DET = 300


def evaluate(
    model: torch.nn.Module | PathLike,
    data: Paths,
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
    resize: str | None = None,
    spec: HeadSpec | None = None,
    out: PathLike | None = None,
    json_file: PathLike | None = None,
    results_file: PathLike | None = None,
    yolo_rows: str | None = None,
    skip_broken: bool = False,
    timed: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Scores a model with COCO's average precision, and with precision, recall and F1.

    Args:
        model: Whatever `Detector` takes.
        data: A dataset's path, or several.
        split: A split's name. The default is the photos that the model has not been trained on.
        size: The input size, as for `Detector`.
        conf_thres: The lowest score that is looked at.
        iou_thres: The threshold of NMS.
        max_det: The most detections in one photo.
        batch: Photos that go through the network together.
        device: As for `Detector`.
        precision: As for `Detector`.
        cfg: The network of Darknet weights.
        names: The model's class names.
        resize: "letterbox" or "stretch", in place of the model's own way.
        spec: What the heads of a module of your own mean.
        out: A folder for charts, the worst photos and tables of the errors.
        json_file: Receives what is returned.
        results_file: Receives the detections in COCO's result format.
        yolo_rows: As for `Dataset`.
        skip_broken: Names and leaves out broken photos, rather than raising InputError.
        timed: Adds "seconds_per_image", from file to boxes. Without it, the result is the same on every run.
        quiet: Prints nothing.

    Returns:
        "AP", "AP50", "AP75" and more; "precision", "recall" and "F1" at "best_conf"; and "per_class" figures.
    """
    options: dict[str, Any] = {"max_det": max_det, "precision": precision, "batch_size": batch, "multi_label": True}
    options |= {"cfg": cfg, "names": names, "resize": resize, "spec": spec}
    detector = Detector(model, size, conf_thres, iou_thres, device, **options)
    display = Display(quiet)
    with display.checking() as advance:
        dataset = Dataset(data, advance, yolo_rows=yolo_rows)
        chosen = choose_photos(dataset, split, detector.info.metadata)
    display.settle_problems(dataset, skip_broken)
    photos = chosen.split
    if not photos.to_find().any():
        raise InputError(f"{dataset}: the {len(photos)} photos of {photos.name} hold no box to find")
    inputs = [*dataset.files_read(), *(path for path in (model, cfg, names) if isinstance(path, str | Path))]
    _check_outputs(out, [json_file, results_file], inputs)
    labels = _dataset_labels(detector.names, dataset, photos)

    detector.classes = None if min(labels) >= 0 else [theirs for theirs, ours in enumerate(labels) if ours >= 0]
    began = time.perf_counter()
    detections = SplitPhotos(photos).detect(detector, display)
    seconds = time.perf_counter() - began
    detections[:, 6] = np.array(labels)[detections[:, 6].astype(int)]
    scores = score(photos, dataset.names, detections, conf_thres)
    display.say(chosen.description)
    figures = {"split": photos.name, "images": len(photos), "trained_on": chosen.trained_on, **scores.to_dict()}
    if timed:
        figures["seconds_per_image"] = seconds / len(photos)
    if json_file:
        _write_json(json_file, figures, indent=2)
    if results_file:
        _write_json(results_file, coco_results(detections, image_ids(photos), dataset.category_ids))
    if out is not None:
        write_report(Path(out), photos, dataset.names, detections, scores)
    return figures


def scoring_detector(
    model: torch.nn.Module | PathLike, device: torch.device, precision: torch.dtype | None = None
) -> Detector:
    """A detector as `evaluate` makes it by default."""
    return Detector(model, None, CONF_THRES, IOU_THRES, device, max_det=MAX_DET, multi_label=True, precision=precision)


def _dataset_labels(model_names: list[str], dataset: Dataset, split: Split) -> list[int]:
    """For each class of the model, the dataset's label or -1. Every class that has boxes must be among them."""
    used = np.unique(split.boxes["label"]).tolist()
    labels = match_classes(model_names, dataset.names, used)
    if missing := sorted({*used} - {*labels}):
        known = ", ".join(model_names[:10]) + (f" and {len(model_names) - 10:,} more" if len(model_names) > 10 else "")
        cause = f"the model has no class {dataset.names[missing[0]]!r}; its classes are {known}"
        raise InputError(f"{dataset}: {cause}. If it has that class under another name, rename it with names (--names)")
    return labels


def _check_outputs(out: PathLike | None, files: list[PathLike | None], inputs: Sequence[PathLike]) -> None:
    """Before the work, not after it."""
    paths = [Path(path) for path in files if path]
    if out is not None:
        if Path(out).exists() and not Path(out).is_dir():
            raise InputError(f"{out}: not a folder")
        paths += [Path(out, name) for name in REPORT_FILES]
    for index, path in enumerate(paths):
        if not is_stream(path) and path.resolve() in map(Path.resolve, paths[:index]):
            raise InputError(f"{path}: two outputs would go to this file; name another for one of them")
        refuse_overwriting(path, inputs)


def _write_json(path: PathLike, content: Any, indent: int | None = None) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=indent) + "\n")
