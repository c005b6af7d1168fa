"""Decoding JPEG files, in one thread and in several, beside OpenCV and plain Pillow."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from bench.case import OURS, Case, Work, height_and_width
from tests.conftest import find_real_data
from yolo_cuda.media.photos import read_photo
from yolo_cuda.utils.threads import WORKERS

OPENCV, PILLOW = "OpenCV", "Pillow"


def save_photo(path, size, orientation):
    """Darknet's dog at this (H, W), with a sensor's noise so that the file is as large as a camera's."""
    with Image.open(find_real_data() / "darknet/images/dog.jpg") as dog:
        pixels = np.asarray(dog.resize(size[::-1])) + np.random.default_rng(0).integers(-5, 6, (*size, 1), np.int16)
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90, exif=exif)


def with_pillow(path):
    with Image.open(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        return np.asarray(image)


def decoding(size, threads, orientation=1):
    """Four photos for each thread."""
    folder, pool = tempfile.TemporaryDirectory(), ThreadPoolExecutor(threads)
    save_photo(Path(folder.name, "a.jpg"), height_and_width(size), orientation)

    def in_threads(read):
        return lambda folder: list(pool.map(read, [f"{folder.name}/a.jpg"] * 4 * threads))

    def opencv():
        cv2 = pytest.importorskip("cv2")
        return in_threads(partial(cv2.imread, flags=cv2.IMREAD_COLOR_RGB))

    contenders = {OURS: partial(in_threads, read_photo), OPENCV: opencv, PILLOW: partial(in_threads, with_pillow)}
    return Work([(folder,)], contenders, summarise=lambda photos: photos[0][::16, ::16].copy(), images=4 * threads)


def cases():
    shapes = [
        {"size": size, "threads": threads} for size in ("480x640", "3000x4000") for threads in sorted({1, WORKERS})
    ]
    for shape in [*shapes, {"size": "3000x4000", "threads": 1, "orientation": 6}]:
        yield Case("JPEG decoding", decoding, (OURS, OPENCV, PILLOW), shape)
