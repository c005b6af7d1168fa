"""Turns whatever a user hands to `Detector` into a flat run of files, camera numbers and RGB arrays."""

import glob
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from yolo_cuda.media.images import is_photo, pil_to_rgb
from yolo_cuda.media.video import is_video, stated_length
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike

Source = Path | int | np.ndarray
MAX_CAMERA = 999


def flatten_sources(item: Any, borrowed: bool = False) -> Iterator[Source]:
    """`borrowed` arrays are copied: a generator may refill its buffer while an earlier frame still waits."""
    if isinstance(item, str | os.PathLike):
        yield from find_files(item)
    elif isinstance(item, Image.Image):
        yield _checked_rgb(pil_to_rgb(item))
    elif isinstance(item, np.ndarray | torch.Tensor):
        array = _tensor_to_array(item) if isinstance(item, torch.Tensor) else item
        for image in array if array.ndim == 4 else [array]:
            yield _checked_rgb(image.copy() if borrowed else image)
    elif type(item) is int and 0 <= item <= MAX_CAMERA:
        yield item
    elif isinstance(item, Iterable) and not isinstance(item, bytes | bytearray | Mapping):
        for part in item:
            yield from flatten_sources(part, borrowed or not isinstance(item, list | tuple))
    else:
        kinds = "paths, RGB arrays, PIL images, tensors or a camera's number"
        raise TypeError(f"images must be {kinds}, got {type(item).__name__}")


def find_files(source: PathLike, skip: Path | None = None) -> list[Path]:
    """A file, or the photos and videos in a folder or glob, in sorted order. Subfolders named `skip` are left out."""
    path = Path(source)
    if not os.fspath(source):
        raise InputError("the source is an empty name")
    if path.is_dir():
        found = list(_walk(path, skip and skip.resolve()))
    elif os.path.lexists(path):
        return [path]
    elif glob.escape(str(path)) != str(path):
        matches = map(Path, sorted(glob.iglob(str(path), recursive=True)))  # noqa: PTH207 (patterns may be absolute)
        found = [match for match in matches if _is_media(match) and not match.is_dir()]
    else:
        raise InputError(f"{source}: no such file or folder{'; URLs are not opened' if '://' in str(source) else ''}")
    if not found:
        raise InputError(f"{source}: no photos or videos found")
    return found


def find_inputs(arguments: Iterable[str], skip: Path) -> list[Path | int]:
    """The files and cameras that command-line arguments name, each once. A number is a camera unless it is a file."""
    inputs: list[Path | int] = []
    for argument in arguments:
        is_camera = argument.isdecimal() and len(argument) <= len(str(MAX_CAMERA)) and not Path(argument).exists()
        inputs += [int(argument)] if is_camera else find_files(argument, skip)
    return list(dict.fromkeys(inputs))


def count_images(inputs: Iterable[Path | int]) -> int | None:
    """The number of photos and stated video frames, or None with a camera."""
    total = 0
    for item in inputs:
        if isinstance(item, int):
            return None
        total += stated_length(item) if is_video(item) else 1
    return total


def _is_media(path: Path) -> bool:
    """Hidden files are not: macOS leaves a `._photo.jpg` beside each photo."""
    return not path.name.startswith(".") and (is_photo(path) or is_video(path))


def _walk(folder: Path, skip: Path | None, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    ancestors = (*ancestors, folder.resolve())
    for path in sorted(folder.iterdir()):
        if not path.is_dir():
            yield from filter(_is_media, [path])
        elif not path.name.startswith(".") and path.resolve() not in (skip, *ancestors):
            yield from _walk(path, skip, ancestors)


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
