"""Contact sheets of photos with their boxes."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from yolo_cuda.data.loader import Batch
from yolo_cuda.data.split import Split
from yolo_cuda.media.drawing import Colour, draw_boxes, render_text
from yolo_cuda.media.photos import read_photo, write_photo
from yolo_cuda.media.resizing import Letterbox, resize
from yolo_cuda.utils.files import replacing
from yolo_cuda.utils.text import plain

MAX_TILES = 16
_TILE_SIZE = (512, 512)
_GAP = 4
_TEXT_SIZE = 16
_WHITE = (255, 255, 255)


class Tile(NamedTuple):
    """One photo of a contact sheet. All but `title`, which may have several lines, is as for `draw_boxes`."""

    photo: np.ndarray
    boxes: ArrayLike
    labels: ArrayLike
    scores: ArrayLike | None = None
    title: str = ""
    colours: Sequence[Colour] | None = None
    captions: Sequence[str] | None = None


def draw_labels(path: Path, split: Split, names: Sequence[str]) -> None:
    """Writes a contact sheet of photos from all over a split, with their labels."""
    labelled = ((split.photos[index], split.boxes_of(index)) for index in spread(len(split)))
    tiles = (Tile(read_photo(photo), boxes["xyxy"], boxes["label"]) for photo, boxes in labelled)
    write_contact_sheet(path, tiles, names)


def draw_batch(path: Path, batch: Batch, names: Sequence[str]) -> None:
    """Writes a contact sheet of the first images of a training batch, with their targets."""
    images = batch.images[:MAX_TILES].mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy()
    targets, tiles = batch.targets.cpu().numpy(), []
    for index, image in enumerate(images):
        rows = targets[targets[:, 0] == index]
        corners = np.hstack([rows[:, 2:4] - rows[:, 4:] / 2, rows[:, 2:4] + rows[:, 4:] / 2])
        tiles.append(Tile(image, corners * (image.shape[1::-1] * 2), rows[:, 1]))
    write_contact_sheet(path, tiles, names)


def spread(count: int) -> list[int]:
    """As many indices as a contact sheet has room for, evenly spaced from 0 to `count - 1`."""
    return np.linspace(0, count - 1, min(count, MAX_TILES)).round().astype(int).tolist()


def write_contact_sheet(
    path: Path, tiles: Iterable[Tile], names: Sequence[str], legend: Sequence[tuple[str, Colour]] = ()
) -> None:
    """Writes photos with their boxes side by side, as one picture that is marked as a drawing.

    Args:
        path: The picture to write.
        tiles: At least one. Each is scaled down as it comes, so a generator holds one large photo at a time.
        names: The class names.
        legend: Texts and the colours that they explain, for a strip at the top.
    """
    cells = [_render(tile, names) for tile in tiles]
    height, width = (_GAP + max(cell.shape[axis] for cell in cells) for axis in (0, 1))
    columns = math.ceil(math.sqrt(len(cells)))
    grid = np.full((math.ceil(len(cells) / columns), height, columns, width, 3), 255, np.uint8)
    for index, cell in enumerate(cells):
        grid[index // columns, : cell.shape[0], index % columns, : cell.shape[1]] = cell
    keys = [render_text(plain(text), _TEXT_SIZE, colour) for text, colour in legend]
    strips = [np.hstack(keys)] if keys else []
    with replacing(path) as partial:
        write_photo(partial, _stack([*strips, grid.reshape(-1, columns * width, 3)[:-_GAP, :-_GAP]]), is_drawing=True)


def _render(tile: Tile, names: Sequence[str]) -> np.ndarray:
    """Scales first and draws then, so that captions can be read whatever the photo's size."""
    fit = Letterbox.fit(tile.photo.shape, _TILE_SIZE, stride=1)
    scaled, boxes = resize(tile.photo, fit.input_size, antialias=True), np.asarray(tile.boxes).reshape(-1, 4)
    drawn = draw_boxes(
        scaled, fit.to_input(boxes), tile.labels, names, tile.scores, colours=tile.colours, captions=tile.captions
    )
    lines = [render_text(plain(line), _TEXT_SIZE, _WHITE)[:, : _TILE_SIZE[1]] for line in tile.title.splitlines()]
    return _stack([*lines, drawn])


def _stack(pictures: list[np.ndarray]) -> np.ndarray:
    """One below the other, filled up with white on the right."""
    width = max(picture.shape[1] for picture in pictures)
    return np.vstack(
        [np.pad(each, [(0, 0), (0, width - each.shape[1]), (0, 0)], constant_values=255) for each in pictures]
    )
