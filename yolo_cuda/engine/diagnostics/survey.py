"""Looks a dataset over before any training: its faults, its samples, and the anchors that suit it."""

import os
import re
from dataclasses import dataclass
from itertools import combinations, count
from pathlib import Path

import numpy as np

from yolo_cuda.data.anchors import AnchorFit, kmeans_anchors, letterboxed_sizes, measure_fit
from yolo_cuda.data.dataset import Dataset, Split
from yolo_cuda.data.records import Problem
from yolo_cuda.models.architecture import Size
from yolo_cuda.reports.pictures import draw_labels
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights import find_architecture


@dataclass(frozen=True)
class Survey:
    format: str
    names: list[str]
    splits: list[Split]
    errors: list[str]
    warnings: list[str]
    pictures: list[Path]


@dataclass(frozen=True)
class AnchorAdvice:
    anchors: list[tuple[int, int]]
    size: tuple[int, int]
    boxes: int
    fitted: AnchorFit
    current: AnchorFit  # of the model's own anchors


def check_dataset(data: PathLike, out: Path) -> Survey:
    """Reads every split, and draws a sheet of each into `out`."""
    splits = []
    with Display().checking() as advance:
        dataset = Dataset(data, advance)
        for name in dataset.splits:
            try:
                splits.append(dataset.read(name))
            except (InputError, OSError) as error:
                dataset.problems.append(Problem(str(error)))
    for first, second in combinations([split for split in splits if split.name in ("train", "val", "test")], 2):
        dataset.note_overlap(first, second)
    for split in splits:
        if not len(split.boxes):
            dataset.problems.append(Problem(f"{data}: {split.name} holds no box", is_error=split.name != "test"))
    pictures = []
    for split in filter(len, splits):
        pictures.append(_unused_picture(out, split.name))
        draw_labels(pictures[-1], split, dataset.names)
    return Survey(dataset.format, dataset.names, splits, dataset.messages(True), dataset.messages(False), pictures)


def _unused_picture(folder: Path, split: str) -> Path:
    stem = re.sub(r"[^\w-]", "_", split)[:60]
    paths = (folder / f"{stem}{f'-{number}' * (number > 1)}.jpg" for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def advise_anchors(data: PathLike, model: str, size: Size | None, k: int | None, seed: int) -> AnchorAdvice:
    architecture, display = find_architecture(model).adapted(size=size), Display()
    with display.checking() as advance:
        dataset = Dataset(data, advance)
        split = dataset.read_for_training("train")
    display.settle_problems(dataset, skip_broken=False)
    sizes = letterboxed_sizes(split, architecture.input_size)
    current = np.concatenate(architecture.spec.anchors)
    if len(sizes) < (k := k or len(current)):
        raise InputError(f"{data}: {len(sizes)} training boxes are too few for {k} anchors")
    anchors = [(w, h) for w, h in kmeans_anchors(sizes, k, seed).round().clamp(min=1).int().tolist()]
    fits = measure_fit(sizes, anchors), measure_fit(sizes, current)
    return AnchorAdvice(anchors, architecture.input_size, len(sizes), *fits)
