"""Scores a model during a run, with the photos shared among the processes."""

import torch

from yolo_cuda.engine.evaluation.metrics import score
from yolo_cuda.engine.evaluation.photos import SplitPhotos
from yolo_cuda.engine.evaluation.scoring import scoring_detector
from yolo_cuda.engine.training.data import Data
from yolo_cuda.engine.training.distributed import ProcessGroup
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.engine.training.state import VALIDATION_FIGURES
from yolo_cuda.models import Network
from yolo_cuda.reports.progress import Display


class Validator:
    """Keeps the resized photos from one epoch to the next, in at most half of the run's cache."""

    def __init__(
        self, data: Data, size: tuple[int, int], settings: Settings, group: ProcessGroup, display: Display
    ) -> None:
        self._data, self._group, self._display = data, group, display
        share = range(group.rank, len(data.val), group.world_size)
        self.cache_bytes = min(len(share) * size[0] * size[1] * 3, settings.cache_bytes // 2)
        self._photos = SplitPhotos(data.val, share, self.cache_bytes)

    def score(self, model: Network, precision: torch.dtype | None = None) -> dict[str, float]:
        """Returns the figures, and gives rank 0's model its best confidence. The default precision is `eval`'s."""
        share = self._photos.detect(scoring_detector(model, self._group.device, precision), self._display)
        detections = self._group.all_gather_rows(torch.from_numpy(share)).numpy()
        rows = torch.empty(0, len(VALIDATION_FIGURES), dtype=torch.float64)
        if self._group.is_main:
            figures = score(self._data.val, self._data.names, detections).to_dict()
            model.metadata["best_conf"] = figures["best_conf"]
            rows = rows.new_tensor([[figures[key] for key in VALIDATION_FIGURES]])
        return dict(zip(VALIDATION_FIGURES, self._group.all_gather_rows(rows)[0].tolist(), strict=True))
