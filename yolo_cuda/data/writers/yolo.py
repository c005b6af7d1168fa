"""YOLO labels in the layout of ultralytics, which CVAT imports too. labelImg needs the classes.txt beside them."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import yaml
from numpy.typing import ArrayLike

from yolo_cuda.data.formats.settings_files import read_yaml, yaml_names
from yolo_cuda.data.formats.splits import UNSPLIT
from yolo_cuda.data.split import Split
from yolo_cuda.data.writers.photos import adding_photo
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import replacing

_EXACT_DECIMALS = 10


def yolo_rows(size: Sequence[int], xyxy: ArrayLike, labels: ArrayLike, decimals: int = 6) -> str:
    """The text of a label file, from boxes in the pixels of a photo of `size` (H, W)."""
    corners = np.asarray(xyxy, float).reshape(-1, 2, 2)
    rows = np.hstack([corners.sum(axis=1) / 2, corners[:, 1] - corners[:, 0]]) / (size[1], size[0], size[1], size[0])
    return "".join(
        f"{label} {' '.join(f'{value:.{decimals}f}' for value in row)}\n"
        for label, row in zip(np.asarray(labels).tolist(), rows.tolist(), strict=True)
    )


class YoloWriter:
    """Writes the class names at once, so that the dataset is whole after each photo.

    Args:
        folder: A new folder, or one that was written with the same classes, which is added to.
        names: The classes.
        splits: Any of "train", "val" and "test", or only "all".
        decimals: Of each value in a label file.
    """

    def __init__(self, folder: Path, names: Sequence[str], splits: Sequence[str], decimals: int = 6) -> None:
        self._folder, self._decimals = folder, decimals
        settings, names = folder / "data.yaml", [name.strip() for name in names]
        if settings.exists():
            if yaml_names(read_yaml(settings).get("names"), settings) != names:
                raise InputError(f"{folder}: it holds a dataset of other classes; write to another folder")
            return
        for split in splits:
            self._subfolder("images", split).mkdir(parents=True, exist_ok=True)
            _write(self._subfolder("labels", split) / "classes.txt", "".join(f"{_one_line(name)}\n" for name in names))
        content = {split: f"images/{split}" for split in splits if split != UNSPLIT} | {"names": dict(enumerate(names))}
        _write(settings, yaml.safe_dump(content, allow_unicode=True, sort_keys=False))

    def add(
        self, split: str, name: str, photo: Path | np.ndarray, size: Sequence[int], xyxy: ArrayLike, labels: ArrayLike
    ) -> None:
        """Adds a photo and its label file. Several threads may call this at once.

        Args:
            split: One of the writer's.
            name: The photo's file name. It gets a number if it is taken.
            photo: A file to copy, or RGB pixels.
            size: The upright photo's (H, W).
            xyxy: `[n, 4]` boxes in its pixels.
            labels: `[n]` classes.
        """
        folders = self._subfolder("images", split), self._subfolder("labels", split)
        with adding_photo(photo, name, *folders, ".txt") as (_, label):
            label.write_text(yolo_rows(size, xyxy, labels, self._decimals))

    def _subfolder(self, kind: str, split: str) -> Path:
        return self._folder / kind / ("" if split == UNSPLIT else split)


def write_yolo(folder: Path, splits: Sequence[Split], names: Sequence[str], advance: Callable[[], None]) -> None:
    """YOLO has no crowds, so they are left out."""
    writer = YoloWriter(folder, names, [split.name for split in splits], _EXACT_DECIMALS)
    for split in splits:
        for index, photo in enumerate(split.photos):
            boxes = split.boxes_of(index)
            boxes = boxes[~boxes["crowd"]]
            writer.add(split.name, photo.name, photo, split.sizes[index, ::-1].tolist(), boxes["xyxy"], boxes["label"])
            advance()


def _one_line(name: str) -> str:
    return name.replace("\r", " ").replace("\n", " ")


def _write(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
