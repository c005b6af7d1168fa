"""What an export does with a dataset: calibrate on its training photos, and compare scores on the others."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from yolo_cuda.data.dataset import Dataset, Paths
from yolo_cuda.data.seen import SeenPhotos
from yolo_cuda.engine.detection.head_source import ModelInfo
from yolo_cuda.engine.evaluation.scoring import evaluate
from yolo_cuda.media.photos import read_photo
from yolo_cuda.media.resizing import letterbox
from yolo_cuda.reports.progress import Display
from yolo_cuda.reports.tables import print_table
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike

CALIBRATION_PHOTOS = 64


@dataclass(frozen=True)
class Trial:
    """The fields after `info`, which describes the export, are arguments of `evaluate`."""

    data: Paths
    info: ModelInfo
    device: str | torch.device
    yolo_rows: str | None
    skip_broken: bool
    quiet: bool

    def calibration_images(self) -> list[np.ndarray]:
        """Training photos from all over the dataset, as the export will get them."""
        display = Display(self.quiet)
        with display.checking() as advance:
            dataset = Dataset(self.data, advance, yolo_rows=self.yolo_rows)
            photos = dataset.read_for_training("train", SeenPhotos.from_metadata(self.info.metadata)).photos
        display.settle_problems(dataset, self.skip_broken)
        if not photos:
            raise InputError(f"{dataset}: there are no training photos to calibrate on")
        chosen = np.linspace(0, len(photos) - 1, min(len(photos), CALIBRATION_PHOTOS)).round().astype(int)
        display.say(f"Calibrating on {len(chosen)} of the {len(photos):,} training photos")
        is_stretched = self.info.resize == "stretch"
        return [letterbox(read_photo(photos[index]), self.info.input_size, stretch=is_stretched)[0] for index in chosen]

    def score(self, model: torch.nn.Module | PathLike, **description: Any) -> dict[str, Any]:
        """At the export's exact size, so that only what the export changes shows."""
        return evaluate(
            model,
            self.data,
            size=self.info.input_size,
            resize=self.info.resize,
            device=self.device,
            yolo_rows=self.yolo_rows,
            skip_broken=self.skip_broken,
            quiet=self.quiet,
            timed=True,
            **description,
        )


def print_comparison(scores: dict[str, dict[str, Any]]) -> None:
    rows = [(name, each["AP50"], each["AP"], f"{1e3 * each['seconds_per_image']:.1f}") for name, each in scores.items()]
    print_table(("", "AP50", "AP", "ms a photo"), rows)
