"""Charts of a model's precision, recall and confusions. They name only as many classes as stay legible."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text

from yolo_cuda.media.fonts import class_caption, plot_fonts
from yolo_cuda.media.photos import write_photo
from yolo_cuda.reports.outcomes import BACKGROUND, shortened
from yolo_cuda.utils.files import replacing

MAX_CURVES = 10  # as many as there are default colours
MAX_CONFUSED_CLASSES = 20
_NAME_LENGTH = 28


class Curves(NamedTuple):
    """What is drawn for one class, or for all together."""

    name: str
    precision_by_recall: np.ndarray  # for recall from 0 to 1
    by_confidence: Sequence[np.ndarray]  # precision, recall and F1, for confidence from 0 to just below 1


def plot_by_recall(path: Path, overall: Curves, classes: Sequence[Curves], total: int) -> None:
    """`classes` are those with the most boxes, of `total`."""
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes, curves = figure.subplots(), [each.precision_by_recall for each in (*classes, overall)]
    _draw_curves(axes, np.linspace(0, 1, len(curves[0])), curves)
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5")
    labels = [f"{each.name}  {each.precision_by_recall.mean():.3f}" for each in (*classes, overall)]
    _add_legend(figure, axes, labels, "AP50", total)
    save_figure(figure, path)


def plot_by_confidence(path: Path, overall: Curves, classes: Sequence[Curves], total: int, best_conf: float) -> None:
    """Precision, recall and F1 against the threshold. The arguments are as for `plot_by_recall`."""
    figure = Figure(figsize=(14, 4), layout="constrained")
    figure.suptitle(f"F1 is highest at confidence {best_conf:g}")
    for index, (axes, title) in enumerate(zip(figure.subplots(1, 3), ("precision", "recall", "F1"), strict=True)):
        curves = [each.by_confidence[index] for each in (*classes, overall)]
        _draw_curves(axes, np.linspace(0, 1, len(curves[0]), endpoint=False), curves)
        axes.axvline(best_conf, color="black", linestyle=":", linewidth=1)
        axes.set(xlabel="confidence", title=title)
    _add_legend(figure, axes, [each.name for each in (*classes, overall)], "at IoU 0.5", total)
    save_figure(figure, path)


def plot_confusion(path: Path, outcomes: np.ndarray, names: Sequence[str], conf: float) -> None:
    """Counts `OUTCOME` rows by true and detected class. Of many classes, it names those with the most errors."""
    counts, ticks = confusion_matrix(outcomes, names)
    side = 4.5 + 0.32 * len(ticks)
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.subplots()
    shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*counts.nonzero(), strict=True):
        colour, size = "white" if shares[row, column] > 0.6 else "black", 12 if len(ticks) < 8 else 7
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=size)
    axes.set_xticks(range(len(ticks)), ticks, rotation=45, ha="right", rotation_mode="anchor")
    axes.set_yticks(range(len(ticks)), ticks)
    axes.set(xlabel="detected as (background: missed)", ylabel="true class (background: false alarm)")
    axes.set_title(f"Boxes at confidence {conf:g},\nshaded by share of their row", fontsize=10)
    _keep_as_text([*axes.get_xticklabels(), *axes.get_yticklabels()])
    save_figure(figure, path)


def confusion_matrix(outcomes: np.ndarray, names: Sequence[str]) -> tuple[np.ndarray, list[str]]:
    """Counts by true and detected class, and the name of each row and column. The last is the background."""
    labels = np.stack([outcomes["true_label"], outcomes["label"]])
    present = np.unique(labels[labels != BACKGROUND])
    wrong = labels[:, labels[0] != labels[1]]
    errors = np.bincount(wrong[wrong != BACKGROUND], minlength=len(names))
    named = np.sort(present[np.argsort(-errors[present], kind="stable")[:MAX_CONFUSED_CLASSES]])
    others = [f"{len(present) - len(named):,} more"] if len(present) > len(named) else []
    ticks = [*(plot_name(names[label], label) for label in named), *others, "background"]
    places = np.full(len(names) + 1, len(named))
    places[named], places[BACKGROUND] = np.arange(len(named)), len(ticks) - 1
    counts = np.zeros((len(ticks), len(ticks)), int)
    np.add.at(counts, tuple(places[labels]), 1)
    return counts, ticks


def plot_name(name: str, label: int) -> str:
    return shortened(class_caption(name, label), _NAME_LENGTH)


def save_figure(figure: Figure, path: Path) -> None:
    """Marks the picture as a drawing, so that it is never taken for a dataset's photo."""
    figure.set_dpi(120)
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    with replacing(path) as partial:
        write_photo(partial, np.asarray(canvas.buffer_rgba())[..., :3], is_drawing=True)


def _draw_curves(axes: Axes, x: np.ndarray, curves: Sequence[np.ndarray]) -> None:
    """The last curve is that of all classes."""
    for curve in curves[:-1]:
        axes.plot(x, curve, linewidth=1)
    axes.plot(x, curves[-1], color="black", linewidth=2.5)
    axes.set(xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)


def _add_legend(figure: Figure, axes: Axes, labels: list[str], title: str, total: int) -> None:
    if total > len(labels) - 1 > 0:
        title += f"\nthe {len(labels) - 1} commonest of {total:,} classes"
    legend = figure.legend(axes.lines[: len(labels)], labels, loc="outside right center", title=title)
    _keep_as_text(legend.get_texts())


def _keep_as_text(texts: Sequence[Text]) -> None:
    fonts = plot_fonts(text.get_text() for text in texts)
    for text in texts:
        text.set(parse_math=False, usetex=False, fontfamily=fonts)
