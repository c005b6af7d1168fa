"""The settings of a training run, and their defaults. Imports nothing heavy, since `--help` shows them."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, Self

from yolo_cuda.utils.errors import InputError

ANCHOR_MODES = ("auto", "keep", "fit")
# These describe the machine. They may change when a run is resumed, and are not kept with it.
MACHINE_SETTINGS = ("device", "precision", "workers", "cache_gb")

_RANGES: dict[str, tuple[float, float]] = {
    "epochs": (1, 100_000),
    "batch": (1, 4_096),
    "accumulate": (1, 1_024),
    "lr": (1e-12, math.inf),
    "val_every": (1, math.inf),
    "workers": (1, 1_024),
    "seed": (0, 2**32 - 1),
    "scale": (0, 9),
    "aspect": (0, 9),
    "saturation": (0, 9),
    "value": (0, 9),
} | dict.fromkeys(("shift", "flip", "flip_vertical", "mosaic", "hue"), (0, 1))


@dataclass(frozen=True)
class Settings:
    model: str | None = None  # None: that of `weights`, else yolov3
    weights: str | None = None
    size: tuple[int, int] | None = None  # None: the model's
    epochs: int = 100
    batch: int = 16  # over all processes
    accumulate: int = 1
    lr: float | None = None  # None: chosen from the run's length
    weight_decay: float = 0.05
    freeze: int = 0
    anchors: str = "auto"
    multi_scale: bool = False
    scale: float = 0.25
    aspect: float = 0.15
    shift: float = 0.1
    flip: float = 0.5
    flip_vertical: float = 0.0
    mosaic: float = 0.5
    hue: float = 0.015
    saturation: float = 0.4
    value: float = 0.25
    seed: int = 0
    val_every: int = 1
    skip_broken: bool = False
    device: str | None = None
    precision: str | None = None
    workers: int | None = None
    cache_gb: float = 2.0

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """Checks each flag and brings it to its plain type. None stands for the default."""
        known = [field.name for field in fields(cls)]
        if unknown := sorted(flags.keys() - known):
            raise InputError(f"there is no training setting {unknown[0]!r}, only {', '.join(known)}")
        return cls(**{name: _checked(name, value) for name, value in flags.items() if value is not None})

    def of_the_run(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in MACHINE_SETTINGS}

    def resumed_with(self, flags: Mapping[str, Any]) -> Self:
        """These stored settings on today's machine. Any other flag that is given must say what the run said."""
        settings = self.from_flags(asdict(self) | {name: value for name, value in flags.items() if value is not None})
        for name, value in settings.of_the_run().items():
            if value != (stored := getattr(self, name)):
                advice = "leave it out, or start a new run with this one's checkpoint as its weights"
                raise InputError(f"the run began with {name} {stored}, so it cannot resume with {value}; {advice}")
        return settings


def _checked(name: str, value: Any) -> Any:
    default = getattr(Settings, name)
    if name == "size":
        from yolo_cuda.models.architecture import as_height_width

        return as_height_width(value)
    if name == "anchors" and value not in ANCHOR_MODES:
        raise InputError(f"anchors must be one of {', '.join(ANCHOR_MODES)}, got {value!r}")
    if name in ("model", "weights") and not isinstance(value, str | PathLike):
        raise InputError(f"{name} must be a name or a path, got {type(value).__name__}")
    if isinstance(default, bool):
        return bool(value)
    if name not in _RANGES and not isinstance(default, int | float):
        return fspath(value) if isinstance(value, PathLike) else str(value)
    low, high = _RANGES.get(name, (0, math.inf))
    is_whole = not isinstance(default, float) and name != "lr"
    if not (isinstance(value, Integral if is_whole else Real) and low <= float(value) <= min(high, 1e30)):
        span = f"from {low:,} " + ("up" if high == math.inf else f"to {high:,}")
        raise InputError(f"{name} must be a {'whole ' * is_whole}number {span}, got {value!r}")
    return int(float(value)) if is_whole else float(value)
