"""The settings of a training run, and their defaults. Imports nothing heavy, since `--help` shows them."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, Self

from yolo_cuda.data.augment_options import DEFAULT_AUGMENTATION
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
    """The keywords of `train`. None leaves the choice to the run.

    Args:
        model: "yolov3", "tiny", "spp" or a cfg file. The default is that of `weights`, else "yolov3".
        weights: A checkpoint, Darknet weights, a backbone or an official name to start from.
        size: N, where batches are trimmed to their photos, or an exact (H, W). The default is the model's.
        resize: "letterbox" or "stretch". The default is the model's.
        epochs: Passes over the training photos.
        batch: Photos in a batch, over all processes. The default is halved for a short run in one process.
        accumulate: Batches in one optimiser step.
        lr: The peak learning rate of new layers, which pretrained ones follow. The default goes by the run's length.
        weight_decay: On convolution kernels, as in AdamW.
        freeze: How many first layers stay as `weights` has them.
        anchors: "auto" refits poor anchors, "keep" never does, "fit" always.
        multi_scale: Varies the input size.
        scale: As in `Augmentation`, like the next eight. The defaults are `DEFAULT_AUGMENTATION`.
        aspect: Change of proportions.
        shift: Share of the input.
        flip: Chance of a flip left to right. The default is 0 for a cfg with `flip=0`.
        flip_vertical: Chance of a flip upside down.
        mosaic: Chance of a mosaic.
        hue: Share of the colour circle.
        saturation: Change of saturation.
        value: Change of brightness.
        seed: Settles the first weights, the order and the augmentation.
        val_every: Epochs between validations.
        yolo_rows: As for `Dataset`.
        skip_broken: Names and leaves out broken photos, rather than raising InputError.
        device: "cpu", "cuda" or "cuda:N". The default is the GPU if there is one.
        precision: "float32", "float16" or "bfloat16". The default is the fastest that the device has.
        workers: Decoding threads in each process.
        cache_gb: Memory for decoded photos in each process.
    """

    model: str | None = None
    weights: str | None = None
    size: int | tuple[int, int] | None = None
    resize: str | None = None
    epochs: int = 100
    batch: int = 16
    accumulate: int = 1
    lr: float | None = None
    weight_decay: float = 0.05
    freeze: int = 0
    anchors: str = "auto"
    multi_scale: bool = False
    scale: float = DEFAULT_AUGMENTATION.scale
    aspect: float = DEFAULT_AUGMENTATION.aspect
    shift: float = DEFAULT_AUGMENTATION.shift
    flip: float | None = None
    flip_vertical: float = DEFAULT_AUGMENTATION.flip_vertical
    mosaic: float = DEFAULT_AUGMENTATION.mosaic
    hue: float = DEFAULT_AUGMENTATION.hue
    saturation: float = DEFAULT_AUGMENTATION.saturation
    value: float = DEFAULT_AUGMENTATION.value
    seed: int = 0
    val_every: int = 1
    yolo_rows: str | None = None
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

    @property
    def cache_bytes(self) -> int:
        return int(self.cache_gb * 2**30)

    def of_the_run(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if name not in MACHINE_SETTINGS}

    def resumed_with(self, flags: Mapping[str, Any]) -> Self:
        """These stored settings on today's machine. Any other flag that is given must say what the run said."""
        settings = self.from_flags(asdict(self) | {name: value for name, value in flags.items() if value is not None})
        free = ["yolo_rows", "skip_broken"]  # the dataset's fingerprint tells whether these change anything
        if settings.batch * settings.accumulate == self.batch * self.accumulate:
            free += ["batch", "accumulate"]
        if isinstance(settings.size, int) and self.size == (settings.size,) * 2:  # format 1 stored N so
            settings = replace(settings, size=self.size)
        for name, value in settings.of_the_run().items():
            if name not in free and value != (stored := getattr(self, name)):
                advice = "leave it out, or start a new run with this one's checkpoint as its weights"
                raise InputError(f"the run began with {name} {stored}, so it cannot resume with {value}; {advice}")
        return settings


def _checked(name: str, value: Any) -> Any:
    default = getattr(Settings, name)
    if name == "size":
        from yolo_cuda.models.architecture import as_height_width

        size = as_height_width(value)
        return size if isinstance(value, Iterable) else size[0]
    if name == "anchors" and value not in ANCHOR_MODES:
        raise InputError(f"anchors must be one of {', '.join(ANCHOR_MODES)}, got {value!r}")
    if name in ("model", "weights") and not isinstance(value, str | PathLike):
        raise InputError(f"{name} must be a name or a path, got {type(value).__name__}")
    if isinstance(default, bool):
        return bool(value)
    if name not in _RANGES and not isinstance(default, int | float):
        return fspath(value) if isinstance(value, PathLike) else str(value)
    low, high = _RANGES.get(name, (0, math.inf))
    is_whole = not isinstance(default, float) and name not in ("lr", "flip")
    if not (isinstance(value, Integral if is_whole else Real) and low <= float(value) <= min(high, 1e30)):
        span = f"from {low:,} " + ("up" if high == math.inf else f"to {high:,}")
        raise InputError(f"{name} must be a {'whole ' * is_whole}number {span}, got {value!r}")
    return int(float(value)) if is_whole else float(value)
