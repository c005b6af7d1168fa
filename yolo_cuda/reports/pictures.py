"""Contact sheets of labels, augmented batches and detections."""

import math
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from yolo_cuda.data.dataset import Split
from yolo_cuda.data.loader import Batch
from yolo_cuda.engine.detection.detector import Detector
from yolo_cuda.media.images import Letterbox, draw_boxes, read_photo, write_photo
from yolo_cuda.utils.files import replacing

SHEET_PHOTOS = 16
_CELL = (512, 512)
_GAP = 4


def draw_labels(path: Path, split: Split, names: list[str]) -> None:
    cells = []
    for index in _spread(len(split)):
        boxes = split.boxes_of(index)
        cells.append(_cell(read_photo(split.photos[index]), boxes["xyxy"], boxes["label"], names))
    _write_sheet(path, cells)


def draw_batch(path: Path, batch: Batch, names: list[str]) -> None:
    images = batch.images[:SHEET_PHOTOS].mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    targets, cells = batch.targets.cpu().numpy(), []
    for index, image in enumerate(images):
        rows = targets[targets[:, 0] == index]
        corners = np.hstack([rows[:, 2:4] - rows[:, 4:] / 2, rows[:, 2:4] + rows[:, 4:] / 2])
        cells.append(_cell(image, corners * (image.shape[1::-1] * 2), rows[:, 1], names))
    _write_sheet(path, cells)


def draw_detections(path: Path, detector: Detector, split: Split) -> None:
    results = detector.stream([split.photos[index] for index in _spread(len(split))])
    _write_sheet(path, [_cell(each.image, each.boxes, each.labels, detector.names, each.scores) for each in results])


def _spread(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, SHEET_PHOTOS)).round().astype(int).tolist()


def _cell(
    photo: np.ndarray, boxes: ArrayLike, labels: ArrayLike, names: list[str], scores: ArrayLike | None = None
) -> np.ndarray:
    """Scales first and draws then, so that captions can be read whatever the photo's size."""
    fit = Letterbox.fit(photo.shape, _CELL)._replace(top=0, left=0)
    method = cv2.INTER_AREA if fit.width < fit.photo_width else cv2.INTER_CUBIC
    scaled = cv2.resize(photo, (fit.width, fit.height), interpolation=method)
    return draw_boxes(scaled, fit.to_input(np.asarray(boxes)), labels, names, scores)


def _write_sheet(path: Path, cells: list[np.ndarray]) -> None:
    height, width = (_GAP + max(cell.shape[axis] for cell in cells) for axis in (0, 1))
    columns = math.ceil(math.sqrt(len(cells)))
    sheet = np.full((math.ceil(len(cells) / columns), height, columns, width, 3), 255, np.uint8)
    for index, cell in enumerate(cells):
        sheet[index // columns, : cell.shape[0], index % columns, : cell.shape[1]] = cell
    with replacing(path) as partial:
        write_photo(partial, sheet.reshape(-1, columns * width, 3)[:-_GAP, :-_GAP])
