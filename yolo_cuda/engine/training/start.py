"""The model that a run starts from."""

from typing import NamedTuple

from yolo_cuda.common.class_names import goes_by_number
from yolo_cuda.data.anchors import kmeans_anchors, letterboxed_sizes, measure_fit
from yolo_cuda.data.records import listed
from yolo_cuda.data.split import Split
from yolo_cuda.engine.training.data import Data
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.models import Architecture, Network
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.errors import InputError
from yolo_cuda.weights import build, find_architecture
from yolo_cuda.weights.transfer import Pretrained

# Anchors are refitted only where they are poor. Fitted to boxes of much the same size, they would spread those boxes
# over near-equal anchors, each of which then learns from few.
POOR_MEAN_IOU = 0.5
MIN_GAIN = 0.1


class Start(NamedTuple):
    model: Network
    baseline: Network | None  # the same weights with their own anchors, if they know any of the classes
    trained: list[int]  # the layers that the weights filled
    knows_all_classes: bool  # of those with training boxes, and with no layer or anchor new


def first_model(settings: Settings, data: Data, pretrained: Pretrained | None, display: Display) -> Start:
    architecture = _architecture(settings, pretrained.architecture if pretrained else None, len(data.names))
    model = build(architecture, names=data.names)
    filled, kept = (pretrained.copy_into(model), pretrained.kept_classes(model)) if pretrained else ([], {})
    if pretrained:
        layers = f"starts {len(filled)} of the {len(architecture.convs)} convolutions"
        display.say(f"{pretrained.path}: {layers}; {_describe_classes(data.names, kept, pretrained)}")
    if random := [index for index in architecture.convs if index < settings.freeze and index not in filled]:
        raise InputError(f"freeze {settings.freeze} would keep layer {random[0]} random; only given weights can freeze")
    if settings.freeze >= min(architecture.heads):
        raise InputError(f"freeze must be below {min(architecture.heads)}, so that the heads can learn")

    knows_all_classes = len(filled) == len(architecture.convs) and kept.keys() >= {*data.train.boxes["label"].tolist()}
    # However poor its anchors are, such a model has learnt to work with them, and would lose that with others.
    keeps_anchors = knows_all_classes and settings.anchors != "fit"
    refitted = architecture if keeps_anchors else _with_anchors(architecture, data.train, settings, display)
    learning = Network.from_state(refitted, model.state_dict(), data.names)
    model.metadata, learning.metadata = data.seen.to_metadata(), data.seen.to_metadata()
    return Start(learning, model.eval() if kept else None, filled, keeps_anchors)


def _architecture(settings: Settings, trained: Architecture | None, num_classes: int) -> Architecture:
    architecture = trained
    if settings.model is not None or architecture is None:
        named = find_architecture(settings.model or "yolov3")
        is_same = architecture is not None and named.adapted(1).convs == architecture.adapted(1).convs
        if architecture is None or not is_same or (settings.model or "").lower().endswith(".cfg"):
            architecture = named  # else the weights keep the anchors and size that they were trained with
    resize = settings.resize or ("stretch" if trained and trained.resize == "stretch" else None)
    return architecture.adapted(num_classes, size=settings.size, resize=resize)


def _describe_classes(names: list[str], kept: dict[int, int], pretrained: Pretrained) -> str:
    theirs = pretrained.model.names if pretrained.model else None
    by_number = theirs is None or goes_by_number(names, theirs)
    if not kept:
        return "every class is new"
    known = [
        names[ours]
        if not theirs or by_number or names[ours] == theirs[label]
        else f"{names[ours]} (its {theirs[label]})"
        for ours, label in kept.items()
    ]
    known.sort(key=set(names).__contains__)  # the respelt ones first, since few are shown
    new = [name for label, name in enumerate(names) if label not in kept]
    text = f"keeps {len(kept):,} of {len(names):,} classes, by {'number' if by_number else 'name'}: {listed(known)}"
    return f"{text}; new: {listed(new)}" if new else text


def _with_anchors(architecture: Architecture, split: Split, settings: Settings, display: Display) -> Architecture:
    sizes = letterboxed_sizes(split, architecture.input_size, architecture.resize == "stretch")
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
