"""How much training varies its photos. Imports nothing heavy, since `--help` shows the defaults."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Augmentation:
    """How far each property may vary. With all at zero a photo is only fitted to the input.

    Args:
        scale: Zooms by a factor between 1 / (1 + scale) and 1 + scale.
        aspect: Likewise for width / height.
        shift: Shifts by up to this share of the input.
        flip: The chance of a flip left to right.
        flip_vertical: The chance of a flip upside down.
        mosaic: The chance that an image is made from four photos of its batch.
        hue: Turns the hue by up to this share of the colour circle.
        saturation: A factor, as for `scale`.
        value: A factor for the brightness, as for `scale`.
    """

    scale: float = 0.0
    aspect: float = 0.0
    shift: float = 0.0
    flip: float = 0.0
    flip_vertical: float = 0.0
    mosaic: float = 0.0
    hue: float = 0.0
    saturation: float = 0.0
    value: float = 0.0


DEFAULT_AUGMENTATION = Augmentation(
    scale=0.4, aspect=0.15, shift=0.2, flip=0.5, mosaic=0.25, hue=0.015, saturation=0.4, value=0.25
)
