import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import yolo_cuda as yc
from tests.models.support import FILES, assert_same_model, refusal
from yolo_cuda.weights import checkpoint, read_checkpoint, write_checkpoint

FORMAT_1 = FILES / "format1.safetensors"


def test_format_1_still_opens(zoo):
    """Users keep their checkpoints. Never write this file again: add one for each new format."""
    model, tensors, metadata = read_checkpoint(FORMAT_1)
    assert (model.architecture, model.names, metadata) == (zoo.architecture, zoo.names, {"epoch": 7})
    assert tensors["momentum"].tolist() == [0, 1, 2]
    images = torch.rand(1, 3, 32, 48)
    torch.testing.assert_close(model(images), zoo(images), rtol=0, atol=0)


def test_format_2_still_opens(zoo):
    model = yc.load(FILES / "format2.safetensors")
    assert (model.resize, model.architecture.diou_beta, model.architecture.flip) == ("stretch", 0.8, False)
    assert model.metadata == {"best_conf": 0.4}
    torch.testing.assert_close(model.state_dict(), zoo.state_dict(), rtol=0, atol=0)


def test_one_file_carries_the_whole_model(tmp_path):
    anchors = torch.rand(6, 2) * 100 + 1
    model = yc.YOLOv3(2, "tiny", anchors, names=['"quoted"\n', "犬"], input_size=(96, 160))
    yc.save(model.to(memory_format=torch.channels_last), tmp_path / "new" / "a.safetensors")
    assert_same_model(yc.load(tmp_path / "new" / "a.safetensors"), model)


def test_half_precision_is_stored_as_float32_and_extras_as_they_are(zoo, tmp_path):
    shared = torch.arange(4, dtype=torch.uint8)
    write_checkpoint(tmp_path / "a.safetensors", zoo.half(), {"a": shared, "b": shared[1:]})
    model, tensors, _ = read_checkpoint(tmp_path / "a.safetensors")
    assert_same_model(model, zoo.float())
    torch.testing.assert_close(tensors, {"a": shared, "b": shared[1:]})


def test_an_interrupted_write_leaves_the_old_file(zoo, tmp_path, monkeypatch):
    def interrupted(state, path, header):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    yc.save(zoo, tmp_path / "a.safetensors")
    monkeypatch.setattr(checkpoint, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        yc.save(zoo.folded(), tmp_path / "a.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["a.safetensors"]
    assert_same_model(yc.load(tmp_path / "a.safetensors"), zoo)


def test_a_checkpoint_gets_ordinary_permissions(zoo, tmp_path):
    yc.save(zoo, tmp_path / "a.safetensors")
    (tmp_path / "plain").touch()
    assert (tmp_path / "a.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"format": "pt"}, {}, "not a yolo-cuda checkpoint"),
        ({"format_version": "3"}, {}, "version '3' is not known"),
        ({"format_version": "2"}, {}, "'metadata' is missing or damaged"),
        ({"architecture": "[net]\nwidth=x"}, {}, "architecture, line 1"),
        ({"names": '["a"]'}, {}, "1 names for 3 classes"),
        ({"names": "[1, 2, 3]"}, {}, "list of strings"),
        ({"names": "[" * 100_000}, {}, "'names' is missing or damaged"),
        ({}, {"blocks.0.conv.weight": None}, "blocks.0.conv.weight is missing"),
        ({}, {"blocks.0.conv.weight": torch.zeros(1)}, "expected torch.float32 [8, 3, 3, 3]"),
        ({}, {"stray": torch.zeros(1)}, "'stray' does not belong"),
        ({}, {"blocks.0.norm.bias": torch.full((8,), torch.inf)}, "NaN or infinity"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_checkpoint_is_refused(tmp_path, metadata, tensors, cause):
    with safe_open(FORMAT_1, "pt") as file:
        metadata = file.metadata() | metadata
    tensors = {key: value for key, value in (load_file(FORMAT_1) | tensors).items() if value is not None}
    save_file(tensors, tmp_path / "a.safetensors", metadata)
    message = refusal(yc.load, tmp_path / "a.safetensors")
    assert "a.safetensors" in message
    assert cause in message


def test_arguments_that_contradict_a_checkpoint_are_refused():
    assert "its own architecture" in refusal(yc.load, FORMAT_1, cfg="tiny")
    assert "has 3 classes" in refusal(yc.load, FORMAT_1, num_classes=4)
