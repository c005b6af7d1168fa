"""A damaged file either still works or is refused in one line that names it."""

import io
import random

import numpy as np
import pytest
import torch
from PIL import Image

import yolo_cuda as yc
from tests.models.support import FILES, ZOO_CFG
from yolo_cuda.media.photos import photo_size, read_photo
from yolo_cuda.models import Network
from yolo_cuda.weights.cfg.reader import read_cfg
from yolo_cuda.weights.cfg.writer import format_cfg

VALUES = ["", "0", "1", "2", "3", "-1", "-2", "-99", "0.5", "255", "1e9", "1e999", "nan", "1,2", ",", "x", "\x1b[0m"]


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        start = rng.randrange(1 + min(len(data), rng.choice([32, 400, 6000, len(data)])))
        removed, added = rng.choice([(1, 1), (1, 1), (4, 4), (4, 4), (0, 3), (5, 0), (len(data), 0)])
        data[start : start + removed] = rng.choice([rng.randbytes(added), b"\xff" * added, b"9" * added])
    return bytes(data)


def edited(text, rng):
    lines = [line for line in text.splitlines() if line and not line.startswith("#")]
    for _ in range(rng.randint(1, 2)):
        index = rng.randrange(len(lines))
        changed = f"{lines[index].partition('=')[0]}={rng.choice(VALUES)}"
        lines[index : index + 1] = rng.choice([[], [changed], [changed], [rng.choice(lines), lines[index]]])
    return "\n".join(lines).encode()


def fuzz(path, mutate, use, rounds):
    rng, refused = random.Random(0), 0
    for _ in range(rounds):
        path.write_bytes(mutate(rng))
        try:
            use()
        except yc.InputError as error:
            refused += 1
            assert path.stem in str(error)
            assert str(error).isprintable()
            assert len(str(error)) < 600
    assert refused > 0


def test_a_cfg_that_is_accepted_runs_and_can_be_written(tmp_path):
    def use():
        architecture = read_cfg(tmp_path / "fuzzed.cfg")
        (tmp_path / "written.cfg").write_text(format_cfg(architecture))
        assert read_cfg(tmp_path / "written.cfg") == architecture
        heads = Network(architecture).eval()(torch.zeros(1, 3, *architecture.input_size))
        assert [head.shape[1:] for head in heads] == [architecture.shapes[index][:3] for index in architecture.heads]

    fuzz(tmp_path / "fuzzed.cfg", lambda rng: edited(ZOO_CFG, rng), use, rounds=800)


@pytest.mark.parametrize("suffix", [".cfg", ".names", ".weights"])
def test_darknet_files(zoo_copy, suffix):
    content = (FILES / f"zoo{suffix}").read_bytes()
    fuzz(zoo_copy.with_suffix(suffix), lambda rng: damaged(content, rng), lambda: yc.load(zoo_copy), rounds=100)


def test_checkpoints(tmp_path):
    content, path = (FILES / "format1.safetensors").read_bytes(), tmp_path / "fuzzed.safetensors"
    fuzz(path, lambda rng: damaged(content, rng), lambda: yc.load(path), rounds=300)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "TIFF", "WEBP", "PPM"])
def test_photos(tmp_path, kind):
    def use():
        photo = read_photo(tmp_path / "fuzzed.jpg")
        assert (photo.dtype, photo.shape) == (np.uint8, (*photo_size(tmp_path / "fuzzed.jpg"), 3))

    exif, content = Image.Exif(), io.BytesIO()
    exif[274] = 6
    Image.fromarray(np.load(FILES / "zoo.npz")["image"]).save(content, kind, exif=exif)
    fuzz(tmp_path / "fuzzed.jpg", lambda rng: damaged(content.getvalue(), rng), use, rounds=150)
