"""What `Detector` found in one image."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.media.drawing import draw_boxes
from yolo_cuda.media.frames import read_frames
from yolo_cuda.media.photos import read_photo, write_photo
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, is_same_file


@dataclass(eq=False)
class Result:
    """Detections by falling score, as CPU tensors.

    Attributes:
        boxes: `[n, 4]` float32: x1, y1, x2, y2 in the upright image's pixels, clipped to it.
        scores: `[n]` float32.
        labels: `[n]` int64 indices into `names`.
        names: The model's class names.
        size: The image's (H, W).
        source: The file or the camera's number, or None for an image in memory.
        frame: The number of the frame or page, counted from 0, or None for a photo.
        time: When a player shows the frame, in seconds from the start.
        duration: For how many seconds it does.
    """

    boxes: Tensor
    scores: Tensor
    labels: Tensor
    names: Sequence[str] = field(repr=False)
    size: tuple[int, int]
    source: Path | int | None = None
    frame: int | None = None
    pixels: np.ndarray | None = field(default=None, repr=False)  # None once `image` has been let go
    time: float | None = None
    duration: float | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: Any) -> Self:
        """Selects detections, as in `result[result.scores > 0.5]`.

        Args:
            index: A mask, indices, a slice or one index; masks and indices may be tensors, arrays or lists.

        Returns:
            A result for the same image with only those detections.
        """
        if isinstance(index, Tensor):
            index = index.numpy(force=True)
        rows = torch.from_numpy(np.atleast_1d(np.arange(len(self))[index]).copy())
        if rows.ndim != 1:
            raise IndexError(f"an index into detections must have one dimension, got {rows.ndim}")
        return replace(self, boxes=self.boxes[rows], scores=self.scores[rows], labels=self.labels[rows])

    @property
    def image(self) -> np.ndarray:
        """The RGB image, read again from its file if it was let go to save memory."""
        if self.pixels is not None:
            return self.pixels
        assert isinstance(self.source, Path)
        if self.frame is None:
            return read_photo(self.source)
        with closing(read_frames(self.source)) as frames:  # from the start: seeking misses the frame in some formats
            if (frame := next(islice(frames, self.frame, None), None)) is None:
                raise InputError(f"{self.source}: there is no frame {self.frame}")
        return frame.image

    @property
    def source_name(self) -> str | None:
        """The source as records and messages name it."""
        if self.source is None:
            return None
        return f"camera {self.source}" if isinstance(self.source, int) else str(self.source)

    def plot(self) -> np.ndarray:
        """A copy of the RGB image with the detections drawn in."""
        return draw_boxes(self.image, self.boxes.numpy(), self.labels.numpy(), self.names, self.scores.numpy())

    def save(self, path: PathLike) -> None:
        """Writes `plot()` as a photo, marked so that it is never taken for training data.

        Args:
            path: Any file but the original photo. Its ending names the format.
        """
        if isinstance(self.source, Path) and is_same_file(path, self.source):
            raise InputError(f"{path}: this is the original photo; save under another name")
        write_photo(path, self.plot(), is_drawing=True)

    def to_records(self) -> list[dict[str, Any]]:
        """One JSON-ready dict for each detection."""
        where: dict[str, Any] = {"image": self.source_name}
        if self.frame is not None:
            where["frame"] = self.frame
        if self.time is not None:
            where["time"] = round(self.time, 6)
        rows = zip(self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True)
        return [
            where | {"name": self.names[label], "label": label, "score": round(score, 6), "xyxy": _rounded(box)}
            for label, score, box in rows
        ]

    def to_yolo(self) -> str:
        """The lines of a YOLO label file: class, then centre and size as fractions of the image."""
        from yolo_cuda.data.writers.yolo import yolo_rows  # detection alone should not wait for the dataset readers

        return yolo_rows(self.size, self.boxes, self.labels)


def _rounded(box: list[float]) -> list[float]:
    return [round(side, 2) for side in box]
