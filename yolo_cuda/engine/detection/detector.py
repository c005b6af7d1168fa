"""From photos, videos and cameras to boxes in their own pixels."""

import operator
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.engine.detection.frames import Frame, OnError, frame_batches
from yolo_cuda.engine.detection.result import Result
from yolo_cuda.engine.detection.sources import Source, flatten_sources
from yolo_cuda.models import Network
from yolo_cuda.models.architecture import Size
from yolo_cuda.models.onednn import can_pack, pack_convolutions
from yolo_cuda.ops import Detections, postprocess
from yolo_cuda.utils.device import choose_device, choose_precision
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights import load

# Pixels in a batch when the user names no size. A CPU gains nothing once the activations outgrow its cache.
BATCH_PIXELS = {"cpu": 2 * 416 * 416, "cuda": 32 * 416 * 416}
MAX_AUTOMATIC_BATCH = 32  # each image waits in memory at its full size, however small the input is
# Beyond this, the results of one call let go of images that can be read again.
KEPT_IMAGE_BYTES = 2**29
MAX_DETECTIONS = 1_000_000


class Detector:
    """Finds objects with a model, or with the weights at a path or of an official name.

    It works on a folded copy, so the model is not changed, and later changes to the model are not seen. `size` is N or
    (H, W). `classes` holds labels or names to keep. `cfg` and `names` are passed to `load`.
    """

    def __init__(
        self,
        model_or_path: Network | PathLike,
        size: Size | None = None,
        conf_thres: float = 0.25,
        iou_thres: float = 0.45,
        device: str | int | torch.device | None = None,
        *,
        max_det: int = 300,
        classes: Iterable[int | str] | None = None,
        agnostic: bool = False,
        multi_label: bool = False,
        precision: str | torch.dtype | None = None,
        batch_size: int | None = None,
        cfg: PathLike | None = None,
        names: PathLike | Sequence[str] | None = None,
    ) -> None:
        check_thresholds(conf_thres, iou_thres, max_det)
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}")
        self.model = _as_model(model_or_path, cfg, names)
        home = next(self.model.parameters()).device
        self.device = choose_device(home if device is None and home.type == "cuda" else device)
        self.dtype = choose_precision(self.device, precision)
        self.names = list(self.model.names)
        self.size = self.model.architecture.adapted(size=size).input_size
        self.conf_thres, self.iou_thres, self.max_det = conf_thres, iou_thres, max_det
        self.classes = None if classes is None else _labels_of(classes, self.names)
        self.agnostic, self.multi_label = agnostic, multi_label
        fitting = BATCH_PIXELS[self.device.type] // (self.size[0] * self.size[1])
        self.batch_size = batch_size or max(1, min(fitting, MAX_AUTOMATIC_BATCH))
        self._network = self.model.folded()
        self._network.input_size = self.size
        self._network.to(self.device, self.dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if can_pack(self.device, self.dtype):
            pack_convolutions(self._network)

    def __call__(self, images: Any) -> list[Result]:
        """One result for each image or frame.

        `images` is a file, folder, glob, RGB uint8 HWC array, PIL image or CHW tensor, or a batch or list of them.
        """
        results, kept_bytes = [], 0
        for result in self._detect(map(_refuse_camera, flatten_sources(images)), _raise):
            if isinstance(result.source, Path):
                kept_bytes += result.image.nbytes
                if kept_bytes > KEPT_IMAGE_BYTES:
                    result.pixels = None
            results.append(result)
        return results

    def stream(self, images: Any, on_error: OnError | None = None) -> Iterator[Result]:
        """Yields results as they come, in bounded memory. It also takes a camera's number.

        With `on_error`, a file that cannot be read is reported to it and skipped.
        """
        return self._detect(flatten_sources(images), on_error or _raise)

    @torch.no_grad()
    def run_batch(self, images: Tensor) -> Detections:
        """Detects in letterboxed `[B, 3, H, W]` images, uint8 or in [0, 1], without a host sync.

        The result stays on the device, and in the pixels of `images`.
        """
        images = images.to(self.device, non_blocking=self.device.type == "cuda")
        inputs = images.to(self.dtype, memory_format=torch.channels_last)
        with torch.autocast(self.device.type, enabled=False):
            heads = self._network(inputs.div_(255) if images.dtype == torch.uint8 else inputs)
        thresholds = (self.conf_thres, self.iou_thres, self.max_det)
        return postprocess(heads, self._network.spec, *thresholds, self.multi_label, self.agnostic, self.classes)

    def _detect(self, sources: Iterable[Source], on_error: OnError) -> Iterator[Result]:
        for frames in frame_batches(sources, self.size, self.batch_size, on_error):
            batch = torch.empty(len(frames), *self.size, 3, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            np.stack([frame.letterboxed for frame in frames], out=batch.numpy())
            found = self.run_batch(batch.permute(0, 3, 1, 2))
            # One copy to the host, and so one wait, for the whole batch.
            rows = torch.cat([found.boxes, found.scores[..., None], found.labels[..., None]], -1).cpu().numpy()
            yield from map(self._result, frames, rows)

    def _result(self, frame: Frame, rows: np.ndarray) -> Result:
        rows = rows[rows[:, 5] >= 0]
        corners = frame.place.to_photo(rows[:, :4])
        inside = (corners[:, 2:] > corners[:, :2]).all(axis=1)  # a box may lie wholly in the grey border
        columns = corners[inside], rows[inside, 4], rows[inside, 5].astype(np.int64)
        boxes, scores, labels = map(torch.from_numpy, columns)
        size = (frame.place.photo_height, frame.place.photo_width)
        return Result(boxes, scores, labels, self.names, size, frame.source, frame.number, frame.fps, frame.image)


def check_thresholds(conf_thres: float, iou_thres: float, max_det: int) -> None:
    for name, value in (("conf_thres", conf_thres), ("iou_thres", iou_thres)):
        if not 0 <= value <= 1:
            raise InputError(f"{name} must be from 0 to 1, got {value}")
    if not 1 <= max_det <= MAX_DETECTIONS:
        raise InputError(f"max_det must be from 1 to {MAX_DETECTIONS:,}, got {max_det}")


def _as_model(model: Network | PathLike, cfg: PathLike | None, names: PathLike | Sequence[str] | None) -> Network:
    if not isinstance(model, torch.nn.Module):
        return load(model, cfg, names=names)
    if not isinstance(model, Network):
        raise TypeError(f"model must be a yolo_cuda network, got {type(model).__name__}; unwrap it first")
    if cfg is not None or names is not None:
        raise InputError("cfg and names go with a weights file; a model has its own, and `model.names` can be set")
    return model


def _labels_of(classes: Iterable[int | str], names: list[str]) -> list[int]:
    labels = []
    for wanted in [classes] if isinstance(classes, str | int) else classes:
        text = wanted if isinstance(wanted, str) else str(operator.index(wanted))
        if isinstance(wanted, str) and wanted in names:
            labels += [label for label, name in enumerate(names) if name == wanted]
        elif text.isdecimal() and int(text) < len(names):
            labels.append(int(text))
        else:
            known = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            raise InputError(f"the model has no class {wanted!r}; it has 0 to {len(names) - 1}: {known}")
    return labels


def _refuse_camera(source: Source) -> Source:
    if isinstance(source, int):
        raise InputError(f"a camera never ends, so it cannot fill a list; loop over detector.stream({source})")
    return source


def _raise(error: Exception) -> None:
    raise error
