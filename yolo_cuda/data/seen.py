"""The photos that a model was trained and validated on, small enough to travel in its metadata."""

import base64
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from yolo_cuda.data.identity import ID_BITS, origin_id
from yolo_cuda.data.split import Split
from yolo_cuda.utils.errors import InputError

_KEY = "photos"
_BYTES = 5  # of each id: against a million photos, one stranger in a million is mistaken for one of them


@dataclass(frozen=True)
class SeenPhotos:
    """Shortened ids. Those of the training photos include their Roboflow origins."""

    trained: frozenset[int]
    validated: frozenset[int]
    is_complete: bool = True  # not if training began from weights whose photos are unknown

    @classmethod
    def of_run(cls, train: Split, val: Split, earlier: "SeenPhotos | None" = None, has_past: bool = False) -> Self:
        """The record of a run.

        Args:
            train: Its training photos.
            val: Its validation photos.
            earlier: The record of the weights that it starts from.
            has_past: Whether those weights, if they have no record, may have been trained on the user's photos.
        """
        origins = filter(None, map(origin_id, train.photos))
        trained = frozenset(map(_shortened, [*train.photo_ids.tolist(), *origins]))
        validated = frozenset(map(_shortened, val.photo_ids.tolist()))
        if earlier:
            return cls(trained | earlier.trained, validated, earlier.is_complete)
        return cls(trained, validated, not has_past)

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self | None:
        """The record in a model's metadata, or None if there is none."""
        if _KEY not in metadata:
            return None
        try:
            record = metadata[_KEY]
            return cls(_decoded(record["trained"]), _decoded(record["validated"]), "incomplete" not in record)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"the model's record of its photos, {_KEY!r} in its metadata, is damaged") from None

    def to_metadata(self) -> dict[str, Any]:
        """What to add to a model's metadata."""
        record = {"trained": _encoded(self.trained), "validated": _encoded(self.validated)}
        return {_KEY: record if self.is_complete else {**record, "incomplete": True}}

    def has_trained_on(self, photo_id: int) -> bool:
        return _shortened(photo_id) in self.trained

    def has_validated_on(self, photo_id: int) -> bool:
        return _shortened(photo_id) in self.validated

    def has_trained_on_twin(self, photo: Path, photo_id: int) -> bool:
        """Also where it was another of Roboflow's copies, which only the file's name suggests."""
        return any(map(self.has_trained_on, filter(None, (photo_id, origin_id(photo)))))


def _shortened(photo_id: int) -> int:
    return photo_id >> (ID_BITS - 8 * _BYTES)


def _encoded(ids: Iterable[int]) -> str:
    return base64.b64encode(b"".join(each.to_bytes(_BYTES) for each in sorted(ids))).decode()


def _decoded(text: str) -> frozenset[int]:
    content = base64.b64decode(text, validate=True)
    return frozenset(int.from_bytes(content[start : start + _BYTES]) for start in range(0, len(content), _BYTES))
