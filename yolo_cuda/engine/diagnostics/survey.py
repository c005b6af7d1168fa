"""Looks a dataset over before any training: its faults, its samples, and the anchors that suit it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from yolo_cuda.data.anchors import AnchorFit, kmeans_anchors, letterboxed_sizes, measure_fit
from yolo_cuda.data.dataset import Dataset, Paths
from yolo_cuda.data.records import Problem, warning
from yolo_cuda.data.split import Split
from yolo_cuda.models.architecture import Size
from yolo_cuda.reports.pictures import draw_labels
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import claim_free_name
from yolo_cuda.weights import find_architecture


@dataclass(frozen=True)
class Origin:
    """One of the datasets that were found."""

    path: Path
    format: str
    photos: dict[str, int]  # sound ones, by split
    left_out: int  # labelled photos that its own lists do not name


@dataclass(frozen=True)
class Survey:
    format: str
    names: list[str]
    origins: list[Origin]
    splits: list[Split]
    for_training: list[Split]  # the training and the validation photos, or nothing if they cannot be read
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


def check_dataset(data: Paths, out: Path, yolo_rows: str | None = None) -> Survey:
    """Reads every split, and then the photos as training would. Draws a contact sheet of each split into `out`."""
    splits, for_training = [], []
    with Display().checking() as advance:
        dataset = Dataset(data, advance, yolo_rows=yolo_rows)
        for name in dataset.splits:
            with _noting_errors(dataset):
                splits.append(dataset.read(name))
    with _noting_errors(dataset):
        for_training = [dataset.read_for_training(name) for name in ("train", "val")]
        dataset.note_overlap(*for_training)
        if not dataset.messages(errors=True):  # else mending those may well bring the boxes back
            dataset.require_boxes(*for_training)
    for split in splits:
        if split.name == "test" and len(splits) > 1:
            for other in for_training:
                dataset.note_overlap(other, split)
        if not len(split.boxes):
            dataset.problems.append(warning(f"{dataset}: {split.name} holds no box"))
    pictures = [_draw(split, dataset.names, out) for split in splits if len(split)]
    messages = dataset.messages(errors=True), dataset.messages(errors=False)
    return Survey(dataset.format, dataset.names, _origins(dataset, splits), splits, for_training, *messages, pictures)


@contextmanager
def _noting_errors(dataset: Dataset) -> Iterator[None]:
    try:
        yield
    except (InputError, OSError) as error:
        dataset.problems.append(Problem(str(error)))


def _origins(dataset: Dataset, splits: list[Split]) -> list[Origin]:
    sound = {split.name: set(split.photos) for split in splits}
    origins = []
    for source in dataset.catalog.sources:
        names = [name for name in source.splits if name in sound]
        photos = {name: sum(record.photo in sound[name] for record in source.listed(name)) for name in names}
        origins.append(Origin(source.path, source.format, photos, len(source.left_out)))
    return origins


def _draw(split: Split, names: list[str], folder: Path) -> Path:
    stem = re.sub(r"[^\w-]", "_", split.name)[:60]
    path = Path(f"{claim_free_name(folder / stem, '.jpg')}.jpg")
    draw_labels(path, split, names)
    return path


def advise_anchors(
    data: Paths, model: str, size: Size | None, k: int | None, seed: int, yolo_rows: str | None = None
) -> AnchorAdvice:
    """Fits `k` anchors, or as many as the model has, to the training boxes at `size`, and compares the model's."""
    architecture, display = find_architecture(model).adapted(size=size), Display()
    with display.checking() as advance:
        dataset = Dataset(data, advance, yolo_rows=yolo_rows)
        split = dataset.read_for_training("train")
    display.settle_problems(dataset, skip_broken=False)
    sizes = letterboxed_sizes(split, architecture.input_size, architecture.resize == "stretch")
    current = np.concatenate(architecture.spec.anchors)
    if len(sizes) < (k := k or len(current)):
        raise InputError(f"{dataset}: {len(sizes)} training boxes are too few for {k} anchors")
    anchors = [(w, h) for w, h in kmeans_anchors(sizes, k, seed).round().clamp(min=1).int().tolist()]
    fits = measure_fit(sizes, anchors), measure_fit(sizes, current)
    return AnchorAdvice(anchors, architecture.input_size, len(sizes), *fits)
