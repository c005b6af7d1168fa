"""Which photos to score a model on, given what is known of the photos that it has seen."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from yolo_cuda.data.catalog import Part
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.data.records import counted, have_boxes
from yolo_cuda.data.seen import SeenPhotos
from yolo_cuda.data.split import Split


class ChosenPhotos(NamedTuple):
    split: Split
    trained_on: int | None  # how many of them; None if the model has no record of its photos
    description: str  # one line that says all this


def choose_photos(dataset: Dataset, split: str | None, metadata: Mapping[str, Any]) -> ChosenPhotos:
    """Reads the photos to score.

    Args:
        dataset: The dataset.
        split: The split that the user asked for. Without one, photos are chosen that the model has not trained on.
        metadata: The model's. It may hold the record of its photos, or say that these are official weights.

    Returns:
        The photos, how many of them the model is known to have trained on, and a description.
    """
    seen = SeenPhotos.from_metadata(metadata)
    is_known = seen.is_complete if seen else "official" in metadata
    means_held_out = split in ("val", "held-out") and split not in dataset.splits and dataset.holds_out
    if split is not None and not means_held_out:
        photos, which = _whole(dataset.read(split))
    elif seen and (unseen := _unseen(dataset, seen)):
        photos, which = unseen
    elif means_held_out or (dataset.holds_out and _has_pool(dataset) and not is_known):
        photos, which = _held_out(dataset)
    else:
        photos, which = _whole(_read(dataset, _parts_for_strangers(dataset)))
    trained_on = sum(map(seen.has_trained_on, photos.photo_ids.tolist())) if seen else None
    known = f"the model is known to have trained on {trained_on or 0:,} of them"
    caveat = "" if seen else " (it has no record of its photos)"
    return ChosenPhotos(photos, trained_on, f"Scored {counted(len(photos), 'photo')}: {which}; {known}{caveat}")


def _has_pool(dataset: Dataset) -> bool:
    return not {*dataset.splits} <= {"val", "test"}


def _whole(photos: Split) -> tuple[Split, str]:
    return photos, f"the whole split {photos.name}"


def _held_out(dataset: Dataset) -> tuple[Split, str]:
    which = "val and those" if dataset.roles.val else "those"
    return dataset.read_for_training(
        "val"
    ), f"{which} that train holds out of the split {_names(dataset.roles.divided)}"


def _parts_for_strangers(dataset: Dataset) -> list[Part]:
    """For a model that has trained on other datasets."""
    roles = dataset.roles
    if roles.val or not _has_pool(dataset):
        return roles.val + roles.divided
    return dataset.catalog.parts_named("test") or roles.divided


def _unseen(dataset: Dataset, seen: SeenPhotos) -> tuple[Split, str] | None:
    """What is left to validate on without the model's training photos, or None if it has seen nothing here."""
    roles = dataset.roles
    val, pool = dataset.catalog.records(roles.val), dataset.catalog.records(roles.divided)
    dataset.scanner.inspect("val", val)
    ids = dataset.scanner.ids(val + pool)
    unseen = [record for record in val if not seen.has_trained_on(ids[record.photo])]
    unseen += [record for record in pool if not seen.has_trained_on_twin(record.photo, ids[record.photo])]
    passed_over = len(val) + len(pool) - len(unseen)
    if not passed_over and not any(map(seen.has_validated_on, ids.values())):
        return None
    parts = roles.val + roles.divided
    if not passed_over:
        return _whole(_read(dataset, parts))
    if not have_boxes(unseen):
        return _held_out(dataset) if roles.divided else None
    photos = dataset.scanner.checked(dataset.validation_name, unseen)
    return photos, f"the split {_names(parts)} without {passed_over:,} training photos or copies of them"


def _read(dataset: Dataset, parts: list[Part]) -> Split:
    return dataset.scanner.checked(_names(parts), dataset.catalog.records(parts))


def _names(parts: list[Part]) -> str:
    return " + ".join(dict.fromkeys(part.split for part in parts))
