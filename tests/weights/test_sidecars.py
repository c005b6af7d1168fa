from dataclasses import replace

import pytest
from safetensors import safe_open

import yolo_cuda as yc
from tests.models.support import FILES, ZOO_CFG, ZOO_WEIGHTS, assert_same_model, refusal
from yolo_cuda.weights import build
from yolo_cuda.weights.metadata import current_metadata

ZOO_BYTES = ZOO_WEIGHTS.read_bytes()


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("name", ["a.weights", "a.safetensors"])
@pytest.mark.parametrize("resize", ["letterbox", "stretch"])
def test_files_carry_settings_and_metadata(zoo, tmp_path, name, resize):
    zoo.architecture = replace(zoo.architecture, resize=resize, nms_kind="diounms", beta_nms=0.8, flip=False)
    zoo.metadata = {"best_conf": 0.4, "photos": ["犬"]}
    assert sorted(yc.save(zoo, tmp_path / name)) == sorted(tmp_path.iterdir())
    assert_same_model(yc.load(tmp_path / name), zoo)
    assert yc.load(tmp_path / name).metadata == zoo.metadata

    zoo.metadata = {"when": object()}
    assert "JSON can hold" in refusal(yc.save, zoo, tmp_path / name)
    zoo.metadata = {}
    assert sorted(yc.save(zoo, tmp_path / name)) == sorted(tmp_path.iterdir())
    assert yc.load(tmp_path / name).metadata == {}


def test_metadata_holds_only_for_the_weights_it_came_with(zoo, tmp_path):
    zoo.metadata = {"best_conf": 0.4}
    weights, _, _, sidecar = yc.save(zoo, tmp_path / "a.weights")
    weights.write_bytes(ZOO_BYTES[:-4] + bytes(4))
    with pytest.warns(UserWarning, match="written for other weights"):
        assert yc.load(weights).metadata == {}
    sidecar.write_text("[]")
    assert "a.yolo-cuda.json: the file is damaged" in refusal(yc.load, weights)


def test_weights_stay_official_until_they_change(darknet, tmp_path):
    yc.save(yc.load(darknet / "yolov3-tiny.weights"), tmp_path / "a.weights")
    model = yc.load(tmp_path / "a.weights")
    assert "official" in current_metadata(model.folded())
    model.head_convs()[0].weight.data += 1e-3
    assert current_metadata(model) == {}


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [("a.names", "cat", "kitten"), ("a.cfg", "width=48", "width=96"), ("a.cfg", "letter_box=1\n", "")],
)
def test_an_edited_export_is_never_replaced(zoo, tmp_path, name, old, new):
    yc.save(zoo, tmp_path / "a.weights")
    edit(tmp_path / name, old, new)
    before = contents(tmp_path)
    assert name in refusal(yc.save, zoo, tmp_path / "a.weights")
    assert contents(tmp_path) == before


def test_edits_that_fit_the_model_stay(zoo, tmp_path):
    yc.save(zoo, tmp_path / "a.weights")
    edit(tmp_path / "a.cfg", "batch=1", "batch=64\nflip=0")
    edit(tmp_path / "a.names", "cat", " kitten ")
    before = contents(tmp_path)
    zoo.names = ["kitten", *zoo.names[1:]]
    yc.save(zoo, tmp_path / "a.weights")
    assert contents(tmp_path) == before


def test_a_cfg_without_letter_box_is_mended_only_if_we_wrote_it(zoo, zoo_copy):
    cfg = zoo_copy.with_suffix(".cfg")
    edit(cfg, "letter_box=1\n", "")
    assert "needs letter_box=1 in [net]" in refusal(yc.save, zoo, zoo_copy)
    with safe_open(FILES / "format1.safetensors", "pt") as file:
        cfg.write_text(file.metadata()["architecture"])
    yc.save(zoo, zoo_copy)
    assert_same_model(yc.load(zoo_copy), zoo)


def test_a_users_cfg_is_never_replaced(zoo, zoo_copy, tmp_path):
    yc.save(zoo, zoo_copy)
    other = build(FILES / "zoo.cfg", num_classes=1)
    assert "would be lost" in refusal(yc.save, other, zoo_copy)
    assert (zoo_copy.with_suffix(".cfg").read_text(), zoo_copy.read_bytes()) == (ZOO_CFG, ZOO_BYTES)

    yc.save(zoo, tmp_path / "export.weights")
    yc.save(other, tmp_path / "export.weights")
    assert_same_model(yc.load(tmp_path / "export.weights"), other)


def test_a_name_with_a_line_break_cannot_shift_the_others(zoo, tmp_path):
    zoo.names = ["a\nb", "c", "d"]
    assert "cannot stand on a line" in refusal(yc.save, zoo, tmp_path / "a.weights")
    assert not list(tmp_path.iterdir())
