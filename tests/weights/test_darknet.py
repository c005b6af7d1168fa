import shutil
import struct

import pytest
import torch

import yolo_cuda as yc
from tests.models.support import FILES, ZOO_CFG, ZOO_NAMES, ZOO_WEIGHTS, assert_same_model, refusal
from yolo_cuda.weights import build

ZOO_BYTES = ZOO_WEIGHTS.read_bytes()


def test_weights_round_trip_byte_for_byte(darknet, tmp_path):
    for name in ("yolov3-tiny.weights", "yolo-fastest-1.1.weights"):
        model = yc.load(darknet / name)
        yc.save(model, tmp_path / name)
        written = (tmp_path / name).read_bytes()
        assert written[:20] == struct.pack("<3iQ", 0, 2, 0, 0)
        assert written[20:] == (darknet / name).read_bytes()[20:]
        assert_same_model(yc.load(tmp_path / name), model)


def test_the_old_header_has_a_shorter_count(zoo, zoo_copy):
    zoo_copy.write_bytes(struct.pack("<4i", 0, 1, 0, 123) + ZOO_BYTES[20:])
    assert_same_model(yc.load(zoo_copy), zoo)
    assert not zoo.training


@pytest.mark.parametrize("size", [0, 7, 20, len(ZOO_BYTES) - 1, len(ZOO_BYTES) + 4])
def test_a_wrong_size_is_refused_with_both_sizes(zoo_copy, size):
    zoo_copy.write_bytes(ZOO_BYTES[:size].ljust(size, b"\0"))
    message = refusal(yc.load, zoo_copy)
    assert f"expected {len(ZOO_BYTES)} bytes" in message
    assert f"the file has {size};" in message


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"<!DOCTYPE html><title>Not found</title>", "not a Darknet .weights file"),
        (ZOO_BYTES[:-4] + struct.pack("<f", float("nan")), "holds NaN or infinity"),
        (ZOO_BYTES[:116] + struct.pack("<f", -1) + ZOO_BYTES[120:], "negative variance"),
    ],
    ids=["html", "nan", "variance"],
)
def test_damaged_weights_are_refused(zoo_copy, content, cause):
    zoo_copy.write_bytes(content)
    assert cause in refusal(yc.load, zoo_copy)


def test_a_variance_just_below_zero_is_no_damage(zoo_copy):
    heads = []
    for variance in (0, -7e-44):
        zoo_copy.write_bytes(ZOO_BYTES[:116] + struct.pack("<f", variance) + ZOO_BYTES[120:])
        heads.append(yc.load(zoo_copy)(torch.ones(1, 3, 32, 48)))
    torch.testing.assert_close(*heads, rtol=0, atol=0)


def test_darknet_weights_are_stretched_unless_the_cfg_says_otherwise(zoo_copy):
    assert yc.load(zoo_copy).architecture.resize == "letterbox"
    cfg = zoo_copy.with_suffix(".cfg")
    cfg.write_text(ZOO_CFG.replace("letter_box=1", ""))
    assert yc.load(zoo_copy).architecture.resize == yc.load(zoo_copy, cfg).architecture.resize == "stretch"
    assert yc.load(zoo_copy, resize="letterbox").architecture.resize == build(cfg).architecture.resize == "letterbox"
    assert "letterbox or stretch, got 'crop'" in refusal(yc.load, zoo_copy, resize="crop")


def test_anchors_are_never_guessed(zoo_copy):
    zoo_copy.with_suffix(".cfg").unlink()
    assert "takes a .cfg file or the name of a built-in model" in refusal(yc.load, zoo_copy)
    assert yc.load(zoo_copy, FILES / "zoo.cfg").names == ZOO_NAMES


def test_official_weights_are_known_by_their_hash(darknet, tmp_path):
    path = shutil.copy(darknet / "yolov3-tiny.weights", tmp_path / "renamed.weights")
    (tmp_path / "renamed.cfg").write_text((darknet / "yolov3-tiny.cfg").read_text().replace("1,2,3", "0,1,2"))
    for cfg in (None, "tiny", tmp_path / "renamed.cfg"):
        model = yc.load(path, cfg)
        assert model.spec.anchors[1] == ((23, 27), (37, 58), (81, 82))
        assert model.names == (darknet / "coco.names").read_text().splitlines()
        assert model.architecture.resize == "letterbox"
    (tmp_path / "own.cfg").write_text((tmp_path / "renamed.cfg").read_text().replace("10,14", "11,15"))
    assert yc.load(path, tmp_path / "own.cfg").spec.anchors[1][0] == (11, 15)

    (tmp_path / "renamed.cfg").unlink()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    assert "not official weights" in refusal(yc.load, path)


def test_num_classes_overrides_the_cfg(tmp_path):
    yc.save(build(FILES / "zoo.cfg", num_classes=7), tmp_path / "seven.weights")
    assert yc.load(tmp_path / "seven.weights", FILES / "zoo.cfg", num_classes=7).spec.num_classes == 7
    assert "for this model with 3 classes" in refusal(yc.load, tmp_path / "seven.weights", FILES / "zoo.cfg")


def test_where_names_come_from(zoo_copy, tmp_path):
    zoo_copy.with_suffix(".names").write_bytes("\ufeffa \r\n\r\nb c\r\n\r\n犬\r\n\r\n".encode())
    assert yc.load(zoo_copy).names == ["a", "b c", "犬"]
    assert yc.load(zoo_copy, names=FILES / "zoo.names").names == ZOO_NAMES
    zoo_copy.with_suffix(".names").rename(tmp_path / "obj.names")
    assert yc.load(zoo_copy).names == ["a", "b c", "犬"]
    (tmp_path / "other.names").write_text("x\ny\nz\n")
    assert yc.load(zoo_copy).names == ["0", "1", "2"]


def test_a_blank_line_inside_a_names_file_holds_its_number(zoo_copy):
    zoo_copy.with_suffix(".names").write_text("cat\n\ndog\n\n")
    assert yc.load(zoo_copy).names == ["cat", "1", "dog"]


@pytest.mark.parametrize(("content", "cause"), [(b"a\nb\n", "2 names, but"), (b"a\nb\xe9\nc", "line 2: not UTF-8")])
def test_bad_names_are_refused(zoo_copy, content, cause):
    zoo_copy.with_suffix(".names").write_bytes(content)
    message = refusal(yc.load, zoo_copy)
    assert "zoo.names" in message
    assert cause in message


def test_pickles_and_unknown_endings_are_refused(zoo, tmp_path):
    (tmp_path / "best.pt").touch()
    assert "never opened" in refusal(yc.load, tmp_path / "best.pt")
    assert ".safetensors or .weights" in refusal(yc.save, zoo, tmp_path / "best.pt")
    assert "no such file" in refusal(yc.load, tmp_path / "missing.weights")
