"""Where a run stands. It travels as JSON in the metadata of `last.safetensors`."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from yolo_cuda.engine.training.rates import Rates

LOSS_PARTS = ("box", "obj", "cls")
VALIDATION_FIGURES = ("AP", "AP50", "AP75")


@dataclass
class RunState:
    settings: dict[str, Any]
    fingerprint: str  # of the dataset
    rates: Rates = field(default_factory=Rates)  # blank in format 1
    step: int = 0
    finished: bool = False
    start: dict[str, float] = field(default_factory=dict)  # the figures of the starting weights, if they were scored
    best_ap: float = -1.0
    history: list[dict[str, float]] = field(default_factory=list)  # one row an epoch
    scaler: dict[str, float] = field(default_factory=dict)
    failed_steps: int = 0  # in a row, up to now
    # Of the epoch in hand:
    loss_sums: list[float] = field(default_factory=lambda: [0.0] * len(LOSS_PARTS))
    good_steps: int = 0

    @classmethod
    def from_json(cls, metadata: dict[str, Any]) -> Self:
        """Raises TypeError or ValueError if it is not what a run wrote."""
        entries = {name: value for name, value in metadata.items() if name != "trained_on"}  # of format 1
        entries["rates"] = Rates(**entries.get("rates", {}))
        state = cls(**entries)
        blank = cls({}, "")
        if any(type(value) is not type(getattr(blank, name)) for name, value in vars(state).items()):
            raise TypeError
        losses = dict(zip(LOSS_PARTS, state.loss_sums, strict=True))
        rows = [*state.history, state.rates.factors, {"lr": state.rates.peak_lr}, state.start, state.scaler, losses]
        if state.step < 0 or not all(isinstance(value, int | float) for row in rows for value in dict.values(row)):
            raise ValueError
        return state

    def count(self, losses: list[float], gradient_norm: float) -> None:
        if math.isfinite(sum(losses) + gradient_norm):
            self.loss_sums = [total + loss for total, loss in zip(self.loss_sums, losses, strict=True)]
            self.good_steps, self.failed_steps = self.good_steps + 1, 0
        else:
            self.failed_steps += 1

    def mean_losses(self) -> dict[str, float]:
        sums = zip(LOSS_PARTS, self.loss_sums, strict=True)
        return {part: total / self.good_steps for part, total in sums} if self.good_steps else {}

    def begin_epoch(self) -> None:
        self.loss_sums, self.good_steps = [0.0] * len(LOSS_PARTS), 0

    def is_best(self, ap: float) -> bool:
        """Of equals the later wins, but the starting weights have to be beaten."""
        return ap >= self.best_ap and ap > self.start.get("AP", -1)
