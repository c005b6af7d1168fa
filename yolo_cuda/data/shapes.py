"""A generated dataset of coloured shapes on a mottled ground, in YOLO's format."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from yolo_cuda.media.photos import write_photo

NAMES = ("circle", "square", "triangle")
_MAX_SHAPES = 5
_OVERSAMPLING = 4  # Pillow does not smooth the edges of polygons
_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False)
_OUTLINES = (  # within the square from -1 to 1
    np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]),
    np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]),
    np.array([[0, -1], [1, 1], [-1, 1]]),
)


def write_shapes(folder: Path, counts: dict[str, int], side: int, seed: int = 0) -> Path:
    """Writes `counts[split]` square photos for each split, and returns the dataset's `data.yaml`."""
    rng = np.random.default_rng(seed)
    for split, count in counts.items():
        (folder / "labels" / split).mkdir(parents=True)
        for index in range(count):
            photo, labels = _draw(side, rng)
            write_photo(folder / "images" / split / f"{index:04}.jpg", photo)
            (folder / "labels" / split / f"{index:04}.txt").write_text(labels)
    settings = folder / "data.yaml"
    settings.write_text("".join(f"{split}: images/{split}\n" for split in counts) + f"names: [{', '.join(NAMES)}]\n")
    return settings


def _draw(side: int, rng: np.random.Generator) -> tuple[np.ndarray, str]:
    ground = Image.fromarray(rng.integers(10, 100, (5, 5, 3), np.uint8)).resize((side, side), Image.Resampling.BICUBIC)
    canvas = ground.resize((_OVERSAMPLING * side,) * 2, Image.Resampling.NEAREST)
    placed: list[tuple[np.ndarray, float]] = []
    labels = ""
    for _ in range(_MAX_SHAPES):
        radius = rng.uniform(0.07, 0.19)
        centre = rng.uniform(radius, 1 - radius, 2)
        if any(np.abs(centre - other).max() < 0.8 * (radius + reach) for other, reach in placed):
            continue
        placed.append((centre, radius))
        label, colour = rng.integers(len(NAMES)), rng.permutation([255, *rng.integers(60, 256, 2)])
        outline = (centre + radius * _OUTLINES[label]) * canvas.width
        ImageDraw.Draw(canvas).polygon(outline.ravel().tolist(), tuple(colour.tolist()))
        labels += f"{label} {centre[0]:.5f} {centre[1]:.5f} {2 * radius:.5f} {2 * radius:.5f}\n"
    return np.asarray(canvas.reduce(_OVERSAMPLING)), labels
