"""The photos that a run trains and validates on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Self

from yolo_cuda.common.class_names import match_classes
from yolo_cuda.data.dataset import Dataset, Paths
from yolo_cuda.data.seen import SeenPhotos
from yolo_cuda.data.split import Split
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.reports.progress import Display


@dataclass(frozen=True)
class Data:
    title: str  # the paths, for messages
    train: Split
    val: Split
    names: list[str]
    seen: SeenPhotos  # by this run and by its starting weights
    fingerprint: str  # of the dataset as it was read

    def with_classes(self, names: list[str]) -> Self:
        """The same photos, labelled with `names`. Boxes of other classes are left out."""
        labels = match_classes(self.names, names)
        return replace(self, train=self.train.relabelled(labels), val=self.val.relabelled(labels), names=names)


def read_data(paths: Paths, settings: Settings, metadata: Mapping[str, Any], display: Display) -> Data:
    """`metadata` is that of the starting weights, whose training photos are not held out for validation."""
    earlier = SeenPhotos.from_metadata(metadata)
    with display.checking() as advance:
        dataset = Dataset(paths, advance, yolo_rows=settings.yolo_rows)
        train, val = (dataset.read_for_training(name, earlier) for name in ("train", "val"))
    dataset.note_overlap(train, val)
    display.settle_problems(dataset, settings.skip_broken)
    dataset.require_boxes(train, val)
    held = " (held out, as there is no separate validation split)" if val.name == "held-out" else ""
    counts = f"{len(train):,} training photos, {len(val):,} for validation{held}"
    display.say(
        f"{dataset}: {dataset.format} labels, {len(dataset.names):,} class{'es' * (len(dataset.names) != 1)}, {counts}"
    )
    fingerprint = sha256(ascii([train.fingerprint(), val.fingerprint(), dataset.names]).encode()).hexdigest()
    seen = SeenPhotos.of_run(train, val, earlier, has_past=bool(settings.weights) and "official" not in metadata)
    return Data(str(dataset), train, val, dataset.names, seen, fingerprint)
