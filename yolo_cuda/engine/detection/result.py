"""What `Detector` found in one image."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from yolo_cuda.media.images import draw_boxes, read_photo, write_photo
from yolo_cuda.media.video import read_frame
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, is_same_file


@dataclass(eq=False)
class Result:
    """Detections by falling score, as CPU tensors."""

    boxes: Tensor  # [n, 4] float32: x1, y1, x2, y2 in the upright image's pixels, clipped to it
    scores: Tensor  # [n] float32
    labels: Tensor  # [n] int64, indices into `names`
    names: Sequence[str] = field(repr=False)
    size: tuple[int, int]  # the image's (H, W)
    source: Path | int | None = None  # a file or a camera's number
    frame: int | None = None  # counted from 0, for a video or camera
    fps: float | None = field(default=None, repr=False)
    pixels: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def image(self) -> np.ndarray:
        """The RGB image, read again from its file if it was let go to save memory."""
        if self.pixels is not None:
            return self.pixels
        assert isinstance(self.source, Path)
        return read_photo(self.source) if self.frame is None else read_frame(self.source, self.frame)

    @property
    def source_name(self) -> str | None:
        if self.source is None:
            return None
        return f"camera {self.source}" if isinstance(self.source, int) else str(self.source)

    def plot(self) -> np.ndarray:
        """A copy of the RGB image with the detections drawn in."""
        return draw_boxes(self.image, self.boxes.numpy(), self.labels.numpy(), self.names, self.scores.numpy())

    def save(self, path: PathLike) -> None:
        """Writes `plot()` as a photo."""
        if isinstance(self.source, Path) and is_same_file(path, self.source):
            raise InputError(f"{path}: this is the original photo; save under another name")
        write_photo(path, self.plot())

    def to_records(self) -> list[dict[str, Any]]:
        """One JSON-ready dict for each detection."""
        where = {"image": self.source_name} | ({} if self.frame is None else {"frame": self.frame})
        rows = zip(self.labels.tolist(), self.scores.tolist(), self.boxes.tolist(), strict=True)
        return [
            where | {"name": self.names[label], "label": label, "score": round(score, 6), "xyxy": _rounded(box)}
            for label, score, box in rows
        ]

    def to_yolo(self) -> str:
        """The lines of a YOLO label file: class, then centre and size as fractions of the image."""
        height, width = self.size
        return "".join(
            f"{label} {(x1 + x2) / 2 / width:.6f} {(y1 + y2) / 2 / height:.6f} "
            f"{(x2 - x1) / width:.6f} {(y2 - y1) / height:.6f}\n"
            for label, (x1, y1, x2, y2) in zip(self.labels.tolist(), self.boxes.tolist(), strict=True)
        )


def _rounded(box: list[float]) -> list[float]:
    return [round(side, 2) for side in box]
