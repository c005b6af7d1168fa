"""Runs a `Detector` over the photos of a split."""

from contextlib import closing
from functools import partial

import numpy as np

from yolo_cuda.data.split import Split
from yolo_cuda.engine.detection.detector import Detector
from yolo_cuda.engine.detection.frames import Frame, Resizer, batched
from yolo_cuda.media.photos import read_photo
from yolo_cuda.reports.progress import Display
from yolo_cuda.utils.threads import WORKERS, run_ahead


class SplitPhotos:
    """Photos to score, once or after every epoch.

    Args:
        split: The photos.
        indices: Those of them that this process takes. The default is all.
        cache_bytes: Resized photos are kept up to this, and are not decoded again.
    """

    def __init__(self, split: Split, indices: range | None = None, cache_bytes: int = 0) -> None:
        self._split = split
        self._indices = range(len(split)) if indices is None else indices
        self._free_bytes = cache_bytes
        self._cache: dict[tuple[Resizer, int], Frame] = {}

    def detect(self, detector: Detector, display: Display) -> np.ndarray:
        """`[D, 7]` rows for `score`, with the model's labels, in the order of the photos."""
        resizer = detector.resizer
        # Only inputs of one shape run together, so this order fills the batches.
        order = sorted(self._indices, key=lambda index: resizer.input_size(self._split.sizes[index, ::-1].tolist()))
        jobs = (partial(self._read, resizer, index) for index in order)
        rows = {}
        with display.bar() as update, closing(run_ahead(jobs, WORKERS, max(detector.batch_size, WORKERS))) as frames:
            for batch in batched(zip(order, frames, strict=True), detector.batch_size):
                results = detector.detect_frames([frame for _, frame in batch])
                for (index, frame), found in zip(batch, results, strict=True):
                    self._keep(resizer, index, frame)
                    columns = (found.boxes.numpy(), found.scores.numpy(), found.labels.numpy())
                    rows[index] = np.column_stack([np.full(len(found), index, float), *columns])
                update("scoring", len(rows), len(order))
        return np.concatenate([np.empty((0, 7)), *(rows[index] for index in self._indices)])

    def _read(self, resizer: Resizer, index: int) -> Frame:
        path = self._split.photos[index]
        return self._cache.get((resizer, index)) or resizer.frame(read_photo(path), path)._replace(image=None)

    def _keep(self, resizer: Resizer, index: int, frame: Frame) -> None:
        if (resizer, index) not in self._cache and frame.resized.nbytes <= self._free_bytes:
            self._cache[resizer, index] = frame
            self._free_bytes -= frame.resized.nbytes
