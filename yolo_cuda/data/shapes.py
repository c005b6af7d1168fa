"""A generated dataset of coloured shapes on a mottled ground, in YOLO's format."""

from pathlib import Path

import cv2
import numpy as np

from yolo_cuda.media.images import write_photo

NAMES = ("circle", "square", "triangle")
_MAX_SHAPES = 5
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
    photo = cv2.resize(rng.integers(10, 100, (5, 5, 3), np.uint8), (side, side), interpolation=cv2.INTER_CUBIC)
    placed: list[tuple[np.ndarray, float]] = []
    labels = ""
    for _ in range(_MAX_SHAPES):
        radius = rng.uniform(0.07, 0.19)
        centre = rng.uniform(radius, 1 - radius, 2)
        if any(np.abs(centre - other).max() < 0.8 * (radius + reach) for other, reach in placed):
            continue
        placed.append((centre, radius))
        label, colour = rng.integers(len(NAMES)), rng.permutation([255, *rng.integers(60, 256, 2)])
        sixteenths = ((centre + radius * _OUTLINES[label]) * side - 0.5) * 16
        cv2.fillConvexPoly(photo, sixteenths.round().astype(np.int32), colour.tolist(), cv2.LINE_AA, shift=4)
        labels += f"{label} {centre[0]:.5f} {centre[1]:.5f} {2 * radius:.5f} {2 * radius:.5f}\n"
    return photo, labels
