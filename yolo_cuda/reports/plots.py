"""Charts of a run's losses and of precision against recall."""

import warnings
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from yolo_cuda.engine.evaluation.metrics import Scores
from yolo_cuda.utils.files import replacing
from yolo_cuda.utils.text import plain

_MAX_NAMED_CURVES = 10
_MAX_CURVES = 200


def plot_history(path: Path, history: list[dict[str, float]]) -> None:
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    panels = {"box loss": ["box"], "objectness loss": ["obj"], "class loss": ["cls"], "validation": ["AP50", "AP"]}
    for axes, (title, keys) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for key in keys:
            rows = [row for row in history if key in row]
            axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], marker=".", label=key)
        axes.set(title=title, xlabel="epoch", ylim=(0, 1 if len(keys) > 1 else None))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    axes.legend()
    _save(figure, path)


def plot_precision_recall(path: Path, scores: Scores) -> None:
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes, recall, curves = figure.subplots(), np.linspace(0, 1, 101), scores.curves
    if len(curves) <= _MAX_NAMED_CURVES:
        lines, names = axes.plot(recall, curves.T), [plain(name[:40]) for name in scores.names]
    else:
        axes.plot(recall, curves[:_MAX_CURVES].T, color="grey", linewidth=0.5, alpha=0.5)
        lines, names = [], []
    labels = [f"{name} {curve.mean():.3f}" for name, curve in zip(names, curves, strict=False)]
    lines += axes.plot(recall, curves.mean(axis=0), color="black", linewidth=2.5)
    legend = figure.legend(
        lines, [*labels, f"all classes {curves.mean():.3f}"], loc="outside right upper", title="AP50"
    )
    for text in legend.get_texts():
        text.set(parse_math=False, usetex=False)
    axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1), ylim=(0, 1.02))
    axes.grid(alpha=0.3)
    _save(figure, path)


def _save(figure: Figure, path: Path) -> None:
    with replacing(path) as partial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # a name in a script that the font lacks
        figure.savefig(partial, dpi=120)
