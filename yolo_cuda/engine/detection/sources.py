"""Turns whatever a user hands to `Detector` into a flat run of files, camera numbers and RGB arrays."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from yolo_cuda.engine.detection.files import MAX_CAMERA, find_files
from yolo_cuda.media.frames import has_frames
from yolo_cuda.media.pixels import pil_to_rgb
from yolo_cuda.utils.errors import InputError

# An error stands in the place of a path that gave nothing, so that it comes out after the results before it.
Source = Path | int | np.ndarray | Exception


def flatten_sources(images: Any, bgr: bool = False) -> Iterator[Source]:
    """Yields the sources in `images` one by one, taking no more from a generator than is asked for.

    Args:
        images: A path, glob, array, tensor, PIL image or camera's number, or any nesting of iterables of them.
        bgr: Whether arrays and tensors have their channels in OpenCV's order.
    """

    def flatten(item: Any, borrowed: bool) -> Iterator[Source]:
        """`borrowed` arrays are copied: a generator may refill its buffer while an earlier frame still waits."""
        if isinstance(item, str | os.PathLike):
            errors: list[Exception] = []
            yield from find_files(item, on_error=errors.append)
            yield from errors
        elif isinstance(item, Image.Image):
            yield _checked_rgb(pil_to_rgb(item))
        elif isinstance(item, np.ndarray | torch.Tensor):
            array = _tensor_to_array(item) if isinstance(item, torch.Tensor) else item
            for image in array if array.ndim == 4 else [array]:
                pixels = _checked_rgb(image.copy() if borrowed else image)
                yield pixels[..., ::-1] if bgr else pixels
        elif type(item) is int and 0 <= item <= MAX_CAMERA:
            yield item
        elif isinstance(item, Iterable) and not isinstance(item, bytes | bytearray | Mapping):
            for part in item:
                yield from flatten(part, borrowed or not isinstance(item, list | tuple))
        else:
            kinds = "paths, RGB arrays, PIL images, tensors or a camera's number"
            raise TypeError(f"images must be {kinds}, got {type(item).__name__}")

    return flatten(images, borrowed=False)


def is_moving(source: Source) -> bool:
    """Whether this is a source for `read_frames`: a camera, or a file whose content is not one photo."""
    return isinstance(source, int) or (isinstance(source, Path) and has_frames(source))


def _tensor_to_array(tensor: torch.Tensor) -> np.ndarray:
    if tensor.ndim not in (3, 4) or not (tensor.shape[-3] in (1, 3, 4) or tensor.shape[-1] == 3):
        raise InputError(f"an image tensor must be [3, H, W] or [B, 3, H, W], got {list(tensor.shape)}")
    if tensor.is_floating_point():
        tensor = (tensor.detach().float() * 255).round_()
        if tensor.numel() and not 0 <= (bounds := tensor.aminmax()).min <= bounds.max <= 255:
            found = f"{bounds.min / 255:.3g} to {bounds.max / 255:.3g}"
            raise InputError(f"a floating-point image tensor must hold RGB in [0, 1], got {found}")
    elif tensor.dtype != torch.uint8:
        raise InputError(f"an image tensor must be uint8 or floating point, got {tensor.dtype}")
    if tensor.shape[-3] in (1, 3, 4):
        tensor = tensor.movedim(-3, -1)
    return tensor.to(torch.uint8).contiguous().cpu().numpy()


def _checked_rgb(array: np.ndarray) -> np.ndarray:
    image = array[..., None] if array.ndim == 2 else array
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] not in (1, 3, 4) or image.size == 0:
        raise InputError(f"an image array must be RGB uint8 [H, W, 3], got {array.dtype} {list(array.shape)}")
    return image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]
