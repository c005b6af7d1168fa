"""Anchors from a dataset's box sizes."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.data.augment import filled_share
from yolo_cuda.data.split import Split
from yolo_cuda.utils.errors import InputError

RECALL_IOU = 0.5
MAX_ANCHORS = 100

_MAX_SAMPLE = 20_000
_RESTARTS = 5
_MAX_ROUNDS = 100


class AnchorFit(NamedTuple):
    mean_iou: float  # of each box with its best anchor
    recall: float  # the share of boxes for which that is at least RECALL_IOU


def kmeans_anchors(wh: Any, k: int = 9, seed: int = 0) -> Tensor:
    """`[k, 2]` anchors, smallest area first, by k-means over `[N, 2]` box sizes with distance 1 − IoU.

    Args:
        wh: Widths and heights, as a tensor, an array or lists. Boxes without area are left out.
        k: The number of anchors. Where there are fewer different sizes, some anchors repeat.
        seed: Settles the first guesses.

    Returns:
        A float32 tensor on the CPU, in the unit of `wh`.
    """
    sizes = torch.as_tensor(wh).detach().to("cpu", torch.float64).numpy()
    if sizes.ndim != 2 or sizes.shape[1] != 2:
        raise InputError(f"wh must be [N, 2] widths and heights, got shape {list(sizes.shape)}")
    if not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise InputError("wh must hold finite sizes that are not negative")
    sizes = sizes[(sizes > 0).all(axis=1)]
    if not 1 <= k <= min(len(sizes), MAX_ANCHORS):
        raise InputError(f"k must be from 1 to {MAX_ANCHORS} and at most the {len(sizes)} boxes with an area, got {k}")
    rng = np.random.default_rng(seed)
    if len(sizes) > _MAX_SAMPLE:
        sizes = rng.choice(sizes, _MAX_SAMPLE, replace=False)
    tries = (_refine(sizes, _spread_out(sizes, k, rng)) for _ in range(_RESTARTS))
    best = max(tries, key=lambda anchors: measure_fit(sizes, anchors).mean_iou)
    return torch.from_numpy(best[best.prod(axis=1).argsort(kind="stable")]).float()


def measure_fit(sizes: np.ndarray, anchors: Any) -> AnchorFit:
    best = _size_iou(sizes, np.asarray(anchors, float).reshape(-1, 2)).max(axis=0)
    return AnchorFit(float(best.mean()), float((best >= RECALL_IOU).mean()))


def letterboxed_sizes(split: Split, size: tuple[int, int], stretch: bool = False) -> np.ndarray:
    """`[M, 2]` widths and heights of a split's boxes in an input of `size` (H, W), which photos may `stretch` to."""
    boxes, owners = split.training_boxes()
    shares = 1 if stretch else filled_share(split.sizes, size)[owners]
    return (boxes[:, 2:4] - boxes[:, :2]) * shares * np.array(size[::-1], float)


def _size_iou(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """`[anchors, sizes]`, for boxes that share their centre."""
    (width, height), (anchor_width, anchor_height) = sizes.T, anchors.T[..., None]
    overlap = np.minimum(width, anchor_width) * np.minimum(height, anchor_height)
    return overlap / (width * height + anchor_width * anchor_height - overlap)


def _spread_out(sizes: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """The start of k-means++: each further anchor is most likely a size that the others fit badly."""
    anchors = rng.choice(sizes, 1)
    while len(anchors) < k:
        weights = (1 - _size_iou(sizes, anchors).max(axis=0)) ** 2 + 1e-30
        anchors = np.vstack([anchors, rng.choice(sizes, p=weights / weights.sum())])
    return anchors


def _refine(sizes: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """IoU depends on ratios, so a cluster's centre is its geometric mean."""
    logs = np.log(sizes).T
    for _ in range(_MAX_ROUNDS):
        nearest = _size_iou(sizes, anchors).argmax(axis=0)
        counts = np.bincount(nearest, minlength=len(anchors))[:, None]
        sums = np.column_stack([np.bincount(nearest, side, len(anchors)) for side in logs])
        anchors, previous = np.where(counts > 0, np.exp(sums / counts.clip(1)), anchors), anchors
        if np.allclose(anchors, previous, rtol=1e-4, atol=0):
            break
    return anchors
