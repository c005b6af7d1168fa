"""The chart of a run's losses and validation figures."""

from pathlib import Path

from matplotlib.figure import Figure

from yolo_cuda.reports.plots import save_figure

_PANELS = {"box loss": ["box"], "objectness loss": ["obj"], "class loss": ["cls"], "validation": ["AP50", "AP"]}


def plot_history(path: Path, history: list[dict[str, float]]) -> None:
    """Draws one row of figures for each epoch. A row need not hold every figure."""
    figure = Figure(figsize=(13, 3.2), layout="constrained")
    for axes, (title, keys) in zip(figure.subplots(1, len(_PANELS)), _PANELS.items(), strict=True):
        for key in keys:
            rows = [row for row in history if key in row]
            axes.plot([row["epoch"] for row in rows], [row[key] for row in rows], marker=".", label=key)
        axes.set(title=title, xlabel="epoch", ylim=(0, 1 if len(keys) > 1 else None))
        axes.locator_params("x", integer=True)
        axes.grid(alpha=0.3)
    axes.legend()
    save_figure(figure, path)
