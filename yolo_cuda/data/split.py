"""A part of a dataset after reading and checking: the same few arrays whatever its format."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from yolo_cuda.data.identity import name_bytes


@dataclass
class Split:
    """Sound photos with their boxes as labelled: unclipped, in pixels of the upright photo."""

    name: str
    photos: list[Path]
    sizes: np.ndarray  # [N, 2] of width, height
    photo_ids: np.ndarray  # [N] of int64, from the files' bytes
    image_ids: list[int | str | None]
    boxes: np.ndarray  # [M] of BOX, photo after photo
    starts: np.ndarray  # [N + 1], positions in `boxes`

    def __len__(self) -> int:
        return len(self.photos)

    def boxes_of(self, index: int) -> np.ndarray:
        """One photo's boxes: a structured array with the fields "xyxy", "label", "crowd" and "difficult"."""
        return self.boxes[self.starts[index] : self.starts[index + 1]]

    def owners(self) -> np.ndarray:
        """For each box, its photo's index."""
        return np.repeat(np.arange(len(self)), np.diff(self.starts))

    def to_find(self) -> np.ndarray:
        """For each box, whether a detector is at fault for missing it."""
        return ~(self.boxes["crowd"] | self.boxes["difficult"])

    def training_boxes(self) -> tuple[np.ndarray, np.ndarray]:
        """`[M, 5]` rows of x1, y1, x2, y2 (clipped, as fractions) and class, and their photos' indices."""
        owners = self.owners()
        corners = (self.boxes["xyxy"] / np.tile(self.sizes[owners], 2)).clip(0, 1)
        keep = ~self.boxes["crowd"] & (corners[:, 2:] > corners[:, :2]).all(axis=1)
        return np.column_stack([corners, self.boxes["label"]])[keep].astype(np.float32), owners[keep]

    def relabelled(self, labels: Sequence[int]) -> Self:
        """A copy in which class `c` is `labels[c]`, without the boxes for which that is -1."""
        boxes = self.boxes.copy()
        boxes["label"] = np.asarray(labels, int)[boxes["label"]]
        keep = boxes["label"] >= 0
        return replace(self, boxes=boxes[keep], starts=np.cumsum([0, *keep])[self.starts])

    def fingerprint(self) -> str:
        """Changes with the photos' names, sizes and labels, but not when the dataset moves."""
        digest = hashlib.sha256(b"/".join(map(name_bytes, self.photos)))
        for array in (self.sizes, self.starts, *(self.boxes[key] for key in ("xyxy", "label", "crowd"))):
            digest.update(array.tobytes())
        return digest.hexdigest()
