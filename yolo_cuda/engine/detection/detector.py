"""From photos, videos and cameras to boxes in their own pixels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, compress
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.engine.detection.frames import Frame, Resizer, frame_batches
from yolo_cuda.engine.detection.head_source import HeadSource
from yolo_cuda.engine.detection.opening import open_heads
from yolo_cuda.engine.detection.overflow import CheckedDetections, has_overflowed
from yolo_cuda.engine.detection.result import Result
from yolo_cuda.engine.detection.selection import Classes, Selection, checked_selection
from yolo_cuda.engine.detection.sources import Source, flatten_sources
from yolo_cuda.models.architecture import Size, as_resize
from yolo_cuda.ops import postprocess
from yolo_cuda.utils.errors import InputError, OnError, raise_error
from yolo_cuda.utils.files import PathLike

# Pixels in a batch when the user names no size. A CPU gains nothing once the activations outgrow its cache.
BATCH_PIXELS = {"cpu": 2 * 416 * 416, "cuda": 32 * 416 * 416}
MAX_AUTOMATIC_BATCH = 32  # each image waits in memory at its full size, however small the input is
# Beyond this, the results of one call let go of images that can be read again.
KEPT_IMAGE_BYTES = 2**29


class Detector:
    """Finds objects in photos, videos and arrays. Several threads may share one.

    It works on a copy, so the model is not changed, and later changes to the model are not seen.

    Args:
        model_or_path: A network, a module of your own with a `spec`, a weights or `.onnx` file, or an official name.
        size: N fits each image into N x N and pads it only to the next multiple of the stride, as does the default,
            the model's own size. (H, W) is exact.
        conf_thres: Keeps the detections that score above this.
        iou_thres: Drops a box that overlaps a better one by more than this.
        device: The default is the GPU that the model is on, else any GPU, else the CPU.
        max_det: The most detections in one image.
        classes: Labels or names to keep. None keeps all.
        agnostic: Lets boxes of different classes suppress each other.
        multi_label: Lets a box have every class that scores high enough, not only its best.
        precision: "float32", "float16" or "bfloat16". The default is float16 on a GPU and float32 on a CPU.
        batch_size: Images that go through the network together. The default depends on the device and the size.
        cfg: The network of Darknet weights, as for `load`.
        names: Class names, as for `load`.
        resize: "letterbox" or "stretch", in place of the model's own way.
        spec: What the heads of a module of your own mean.
        bgr: Arrays and tensors are in OpenCV's channel order. `run_batch` still takes RGB.
    """

    def __init__(
        self,
        model_or_path: torch.nn.Module | PathLike,
        size: Size | None = None,
        conf_thres: float = 0.25,
        iou_thres: float = 0.45,
        device: str | int | torch.device | None = None,
        *,
        max_det: int = 300,
        classes: Classes = None,
        agnostic: bool = False,
        multi_label: bool = False,
        precision: str | torch.dtype | None = None,
        batch_size: int | None = None,
        cfg: PathLike | None = None,
        names: PathLike | Sequence[str] | None = None,
        resize: str | None = None,
        spec: HeadSpec | None = None,
        bgr: bool = False,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {batch_size}")
        self._heads = open_heads(model_or_path, size, device, precision, cfg, names, spec)
        self.info, self.device, self.dtype = self._heads.info, self._heads.device, self._heads.dtype
        self.names, self.size = self.info.names, self.info.input_size
        stretch = as_resize(self.info.resize if resize is None else resize) == "stretch"
        self.resizer = Resizer(self.size, stretch, None if isinstance(size, Iterable) else self.info.size_step)
        self.conf_thres, self.iou_thres, self.max_det = conf_thres, iou_thres, max_det
        self.agnostic, self.multi_label, self.bgr = agnostic, multi_label, bgr
        self.classes = self._selection({"classes": classes})["classes"]
        fitting = BATCH_PIXELS[self.device.type] // (self.size[0] * self.size[1])
        self.batch_size = batch_size or max(1, min(fitting, MAX_AUTOMATIC_BATCH))

    def __call__(self, images: Any, *, bgr: bool | None = None, **selection: Unpack[Selection]) -> list[Result]:
        """Detects in all the images, and raises InputError at a file that cannot be read.

        Args:
            images: A file, folder, glob, RGB uint8 HWC array, PIL image or CHW tensor, or a batch or list of them.
            bgr: Replaces the detector's setting for this call.
            **selection: So do `conf_thres`, `iou_thres`, `max_det`, `classes`, `agnostic` and `multi_label`.

        Returns:
            One result for each image or frame, in order.
        """
        sources = map(_refuse_camera, flatten_sources(images, self.bgr if bgr is None else bgr))
        results, kept_bytes = [], 0
        for result in self._detect([sources], raise_error, self._selection(selection)):
            if isinstance(result.source, Path):
                kept_bytes += result.image.nbytes
                if kept_bytes > KEPT_IMAGE_BYTES:
                    result.pixels = None
            results.append(result)
        return results

    def stream(
        self, images: Any, on_error: OnError | None = None, *, bgr: bool | None = None, **selection: Unpack[Selection]
    ) -> Iterator[Result]:
        """Detects in bounded memory. At batch size 1, a generator is asked for an image only after the last result.

        Args:
            images: As for a call, or a camera's number.
            on_error: Gets the error of each file that cannot be read, which is then skipped. None raises it.
            bgr: As for a call.
            **selection: As for a call.

        Returns:
            The results as they come, in order.
        """
        sources = flatten_sources(images, self.bgr if bgr is None else bgr)
        is_live = self.batch_size == 1 and _may_wait(images)
        runs = ([source] for source in sources) if is_live else [sources]
        return self._detect(runs, on_error or raise_error, self._selection(selection))

    def run_batch(self, images: Tensor, **selection: Unpack[Selection]) -> CheckedDetections:
        """Detects in images that have the network's size already, without a host sync.

        Args:
            images: RGB `[B, 3, H, W]` on any device, uint8 or in [0, 1]. They may be overwritten once this returns.
            **selection: As for a call.

        Returns:
            `Detections` on the device, in the pixels of `images`. In float16, `overflowed` marks the images that
            have no valid result there, and `to_list` runs these again in float32.
        """
        checked, may_overflow = self._selection(selection), self.dtype == torch.float16
        if images.is_cpu and self.device.type == "cuda":  # the copy runs later, so it must not read the caller's memory
            images = torch.empty_like(images, pin_memory=True).copy_(images).to(self.device, non_blocking=True)
        else:
            images = images.to(self.device, copy=may_overflow)
        found = self._run(self._heads, images, checked)
        if may_overflow:
            found.in_float32 = lambda: self._run(self._heads.in_float32(), images, checked)
        return found

    def detect_frames(self, frames: list[Frame], **selection: Unpack[Selection]) -> list[Result]:
        """Detects in one batch of frames from `self.resizer`, which a caller may keep to save decoding them again."""
        return self._results(frames, self._selection(selection))

    def _selection(self, changes: Selection) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in Selection.__annotations__ if name not in changes}
        return checked_selection({**own, **changes}, self.names)

    def _detect(
        self, runs: Iterable[Iterable[Source]], on_error: OnError, selection: dict[str, Any]
    ) -> Iterator[Result]:
        """Sources are read ahead only within each of the runs."""
        for sources in runs:
            for frames in frame_batches(sources, self.resizer, self.batch_size, on_error):
                yield from self._results(frames, selection)

    def _results(self, frames: list[Frame], selection: dict[str, Any]) -> list[Result]:
        rows = self._rows(self._heads, frames, selection)
        if (overflowed := np.isnan(rows[:, 0, 5])).any():
            rows[overflowed] = self._rows(self._heads.in_float32(), [*compress(frames, overflowed)], selection)
        return [*map(partial(_result, self.names), frames, rows)]

    def _rows(self, heads: HeadSource, frames: list[Frame], selection: dict[str, Any]) -> np.ndarray:
        """Frames run with those of their own shape, so that none is padded for a neighbour's sake."""
        by_shape = defaultdict(list)
        for index, frame in enumerate(frames):
            by_shape[frame.resized.shape].append(index)
        found = []
        for shape, indices in by_shape.items():
            batch = torch.empty(len(indices), *shape, dtype=torch.uint8, pin_memory=self.device.type == "cuda")
            np.stack([frames[index].resized for index in indices], out=batch.numpy())
            images = batch.to(self.device, non_blocking=True).permute(0, 3, 1, 2)
            found.append(self._run(heads, images, selection).to_rows())
        # One copy to the host, and so one wait, for the whole batch.
        return torch.cat(found).cpu().numpy()[np.argsort([*chain(*by_shape.values())])]

    @torch.no_grad()
    def _run(self, source: HeadSource, images: Tensor, selection: dict[str, Any]) -> CheckedDetections:
        heads = source(images)
        found = CheckedDetections(*postprocess(heads, self.info.spec, **selection, diou_beta=self.info.diou_beta))
        if source.dtype == torch.float16:
            found.overflowed = has_overflowed(heads)
        return found


def _result(names: list[str], frame: Frame, rows: np.ndarray) -> Result:
    rows = rows[rows[:, 5] >= 0]
    corners = frame.place.to_photo(rows[:, :4])
    inside = (corners[:, 2:] > corners[:, :2]).all(axis=1)  # a box may lie wholly in the grey border
    boxes, scores, labels = map(torch.from_numpy, (corners[inside], rows[inside, 4], rows[inside, 5].astype(np.int64)))
    size = (frame.place.photo_height, frame.place.photo_width)
    timing = {"time": frame.time, "duration": frame.duration}
    return Result(boxes, scores, labels, names, size, frame.source, frame=frame.number, pixels=frame.image, **timing)


def _may_wait(images: Any) -> bool:
    """Whether asking for the next image may block until it exists, as a generator over a live feed does."""
    if isinstance(images, list | tuple):
        return any(map(_may_wait, images))
    return isinstance(images, Iterable) and not isinstance(images, str | np.ndarray | Tensor)


def _refuse_camera(source: Source) -> Source:
    if isinstance(source, int):
        raise InputError(f"a camera never ends, so it cannot fill a list; loop over detector.stream({source})")
    return source
