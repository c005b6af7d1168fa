import pytest
import torch

import yolo_cuda as yc
from tests.models.support import FILES, ZOO_WEIGHTS, assert_same_model, refusal
from yolo_cuda.weights import build, open_pretrained
from yolo_cuda.weights.darknet import layer_ends

CONVS = [0, 2, 5, 7, 9, 12, 16, 21]


def head_filters(model):
    return model.head_convs()[0].weight.unflatten(0, (2, -1))


def test_the_same_classes_copy_everything(zoo):
    model = build(zoo.architecture, names=zoo.names)
    assert open_pretrained(ZOO_WEIGHTS).copy_into(model) == CONVS
    assert_same_model(model, zoo)


@pytest.mark.parametrize("weights", [ZOO_WEIGHTS, FILES / "format1.safetensors"])
def test_other_classes_keep_boxes_objectness_and_classes_of_the_same_name(zoo, weights):
    pretrained = open_pretrained(weights)
    model = build(pretrained.architecture, names=["bird", "fish", "cat"])
    fresh = head_filters(model).clone()
    pretrained.copy_into(model)
    assert head_filters(model)[:, [0, 1, 2, 3, 4, 7]].equal(head_filters(zoo)[:, :6])
    assert head_filters(model)[:, 5:7].equal(fresh[:, 5:7])
    torch.testing.assert_close(model.blocks[12].state_dict(), pretrained.model.blocks[12].state_dict())


def test_classes_are_kept_under_other_spellings(zoo):
    pretrained = open_pretrained(ZOO_WEIGHTS)
    pretrained.model.names = ["tvmonitor", "zebra", "traffic light"]
    model = build(zoo.architecture, names=["Traffic_Light", "triangle", "tv"])
    pretrained.copy_into(model)
    assert pretrained.kept_classes(model) == {0: 2, 2: 0}
    assert head_filters(model)[:, [5, 7]].equal(head_filters(zoo)[:, [7, 5]])


def test_equally_many_classes_without_names_go_by_number(zoo_copy):
    zoo_copy.with_suffix(".names").unlink()
    model = build(FILES / "zoo.cfg", names=["a", "b", "c"])
    assert open_pretrained(zoo_copy).kept_classes(model) == {0: 0, 1: 1, 2: 2}


def test_numbers_that_stand_in_for_names_do_not_pair_classes(zoo_copy):
    zoo_copy.with_suffix(".names").unlink()
    model = build(FILES / "zoo.cfg", num_classes=2)
    fresh = head_filters(model).clone()
    open_pretrained(zoo_copy).copy_into(model)
    assert head_filters(model)[:, 5:].equal(fresh[:, 5:])


def test_a_backbone_file_fills_the_first_layers(zoo, tmp_path):
    (tmp_path / "zoo.conv.6").write_bytes(ZOO_WEIGHTS.read_bytes()[: 20 + layer_ends(zoo.architecture)[5]])
    model = build(zoo.architecture, num_classes=1)
    assert open_pretrained(tmp_path / "zoo.conv.6").copy_into(model) == [0, 2, 5]
    assert open_pretrained(tmp_path / "zoo.conv.6").kept_classes(model) == {}
    torch.testing.assert_close(model.blocks[5].state_dict(), zoo.blocks[5].state_dict())


def test_the_class_count_of_bare_weights_follows_from_their_size(zoo, tmp_path):
    (tmp_path / "bare.weights").write_bytes(ZOO_WEIGHTS.read_bytes())
    model = build(zoo.architecture, num_classes=9)
    assert open_pretrained(tmp_path / "bare.weights").copy_into(model) == CONVS
    assert head_filters(model)[:, :5].equal(head_filters(zoo)[:, :5])


def test_weights_that_do_not_fit_are_refused(zoo, tmp_path):
    (tmp_path / "cut.weights").write_bytes(ZOO_WEIGHTS.read_bytes()[:5001])
    assert "its 5001 bytes are neither" in refusal(open_pretrained(tmp_path / "cut.weights").copy_into, zoo)
    assert "another network" in refusal(open_pretrained(ZOO_WEIGHTS).copy_into, yc.YOLOv3(variant="tiny"))
