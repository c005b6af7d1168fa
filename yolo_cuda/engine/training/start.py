"""The data and the model that a run starts from."""

from hashlib import sha256
from typing import NamedTuple

import torch

from yolo_cuda.data.anchors import kmeans_anchors, letterboxed_sizes, measure_fit
from yolo_cuda.data.dataset import Dataset, Split
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.models import Architecture, Network
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights import build, find_architecture, open_pretrained

# Anchors are refitted only where they are poor. Fitted to boxes of much the same size, they would spread those boxes
# over near-equal anchors, each of which then learns from few.
POOR_MEAN_IOU = 0.5
MIN_GAIN = 0.1


class Data(NamedTuple):
    train: Split
    val: Split
    names: list[str]

    def fingerprint(self) -> str:
        return sha256(ascii([self.train.fingerprint(), self.val.fingerprint(), self.names]).encode()).hexdigest()


def read_data(path: PathLike, skip_broken: bool, display: Display) -> Data:
    with display.checking() as advance:
        dataset = Dataset(path, advance)
        train, val = dataset.read_for_training("train"), dataset.read_for_training("val")
    dataset.note_overlap(train, val)
    display.settle_problems(dataset, skip_broken)
    for split, has_boxes in ((train, len(train.training_boxes()[0]) > 0), (val, val.to_find().any())):
        if not has_boxes:
            need = "; at least two photos need boxes, since one is held out" if dataset.holds_out else ""
            raise InputError(f"{path}: the {len(split)} photos of {split.name} hold no box{need}")
    held = " (held out, as there is no separate validation split)" if dataset.holds_out else ""
    counts = f"{len(train):,} training photos, {len(val):,} for validation{held}"
    display.say(f"{path}: {dataset.format} labels, {len(dataset.names):,} classes, {counts}")
    return Data(train, val, dataset.names)


def first_model(settings: Settings, data: Data, display: Display) -> Network:
    pretrained = open_pretrained(settings.weights, settings.model) if settings.weights else None
    architecture = pretrained.architecture if pretrained else None
    if settings.model is not None or architecture is None:
        named = find_architecture(settings.model or "yolov3")
        is_same = architecture is not None and named.adapted(1).convs == architecture.adapted(1).convs
        if architecture is None or not is_same or (settings.model or "").lower().endswith(".cfg"):
            architecture = named  # else the weights keep the anchors and size that they were trained with
    architecture = architecture.adapted(len(data.names), size=settings.size)
    architecture = _with_anchors(architecture, data.train, settings, display)

    torch.manual_seed(settings.seed)
    model = build(architecture, names=data.names)
    filled = pretrained.copy_into(model) if pretrained else []
    if pretrained:
        display.say(f"{pretrained.path}: starts {len(filled)} of the {len(architecture.convs)} convolutions")
    if random := [index for index in architecture.convs if index < settings.freeze and index not in filled]:
        raise InputError(f"freeze {settings.freeze} would keep layer {random[0]} random; only given weights can freeze")
    if settings.freeze >= min(architecture.heads):
        raise InputError(f"freeze must be below {min(architecture.heads)}, so that the heads can learn")
    return model


def _with_anchors(architecture: Architecture, split: Split, settings: Settings, display: Display) -> Architecture:
    sizes = letterboxed_sizes(split, architecture.input_size)
    anchors = [anchor for head in architecture.spec.anchors for anchor in head]
    now = measure_fit(sizes, anchors).mean_iou
    is_poor = now < POOR_MEAN_IOU and len(sizes) >= len(anchors)
    if settings.anchors == "fit" or (settings.anchors == "auto" and is_poor):
        fitted = kmeans_anchors(sizes, len(anchors), settings.seed).double().round(decimals=1).clamp(min=1).tolist()
        then = measure_fit(sizes, fitted).mean_iou
        if settings.anchors == "fit" or then >= now + MIN_GAIN:
            display.say(f"Anchors refitted: mean IoU with the boxes rises from {now:.2f} to {then:.2f}")
            return architecture.adapted(anchors=fitted)
    return architecture
