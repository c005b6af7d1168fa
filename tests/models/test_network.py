import copy
import pickle
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import yolo_cuda as yc
from tests.models.support import FILES, ZOO_CFG, assert_stored_heads, with_opencv_epsilon
from yolo_cuda.models import Network, blocks
from yolo_cuda.models.blocks import MaxPoolBlock
from yolo_cuda.models.layers import MaxPool
from yolo_cuda.weights import find_architecture
from yolo_cuda.weights.cfg.reader import parse_cfg, read_cfg
from yolo_cuda.weights.darknet import layer_ends, payload_bytes
from yolo_cuda.weights.official import OFFICIAL_FILES


@pytest.mark.parametrize(
    ("variant", "parameters", "file_bytes"),
    [("yolov3", 61_949_149, 248_007_048), ("spp", 62_998_749, 252_209_544), ("tiny", 8_852_366, 35_434_956)],
)
def test_built_in_models_have_the_published_sizes(variant, parameters, file_bytes):
    with torch.device("meta"):
        model = yc.YOLOv3(variant=variant)
    assert sum(parameter.numel() for parameter in model.parameters()) == parameters
    assert model.architecture.num_parameters == parameters
    assert 20 + payload_bytes(model.architecture) == file_bytes


def test_the_backbone_file_ends_with_darknet53():
    assert 20 + layer_ends(find_architecture("yolov3"))[73] == OFFICIAL_FILES["darknet53"].size


def test_built_in_layers_equal_the_published_cfg_files(darknet):
    assert find_architecture("yolov3").layers == read_cfg(darknet / "cfg/yolov3.cfg").layers
    assert find_architecture("spp").layers == read_cfg(darknet / "cfg/yolov3-spp.cfg").layers
    assert OFFICIAL_FILES["yolov3-tiny"].architecture() == read_cfg(darknet / "yolov3-tiny.cfg").adapted(
        resize="letterbox"
    )
    assert find_architecture("yolov3").spec == yc.HeadSpec.yolov3()


def test_every_kind_of_layer_matches_opencv(zoo):
    with_opencv_epsilon(zoo)
    assert_stored_heads(zoo, FILES / "zoo.npz", atol=1e-4)
    assert_stored_heads(zoo.folded(), FILES / "zoo.npz", atol=1e-4)


def test_official_tiny_weights_match_opencv(darknet):
    assert_stored_heads(yc.load(darknet / "yolov3-tiny.weights"), darknet / "expected/yolov3-tiny.npz", atol=1e-3)


def test_yolo_fastest_matches_opencv(darknet):
    model = with_opencv_epsilon(yc.load(darknet / "yolo-fastest-1.1.weights"))
    assert_stored_heads(model, darknet / "expected/yolo-fastest-1.1.npz", atol=2e-4)


def test_heads_are_raw_in_both_modes_and_every_parameter_learns():
    model = yc.YOLOv3(num_classes=2, variant="spp")
    images = torch.rand(2, 3, 64, 96)
    heads = model(images)
    assert [head.shape for head in heads] == [(2, 21, 2, 3), (2, 21, 4, 6), (2, 21, 8, 12)]
    assert [head.shape for head in model.eval()(images)] == [head.shape for head in heads]
    sum(head.square().mean() for head in heads).backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def test_a_shortcut_is_not_absorbed_when_another_layer_reads_the_convolution(zoo):
    layers = list(zoo.architecture.layers)
    layers[18] = replace(layers[18], sources=(12,))
    layers[19] = replace(layers[19], stride=1)
    model = Network.from_state(replace(zoo.architecture, layers=tuple(layers)), zoo.state_dict(), None)
    seen = {}
    for index in (12, 18):
        model.blocks[index].register_forward_hook(lambda _, args, out, index=index: seen.update({index: (args, out)}))
    images = torch.rand(1, 3, 32, 48)
    torch.testing.assert_close(model(images)[0], zoo(images)[0])
    assert len(seen[12][0]) == 1
    assert seen[18][1] is seen[12][1]


@pytest.mark.parametrize(
    "layer", [MaxPool(2, 2, 1), MaxPool(2, 1, 1), MaxPool(3, 2, 2), MaxPool(4, 3, 3), MaxPool(3, 1, 4)]
)
@pytest.mark.parametrize("side", [6, 7])
def test_max_pooling_pads_with_minus_infinity(layer, side):
    x = -torch.rand(1, 1, side, side) - 1
    starts = range(-(layer.padding // 2), side + layer.padding - layer.padding // 2 - layer.size + 1, layer.stride)
    windows = [slice(max(start, 0), start + layer.size) for start in starts]
    expected = [[x[0, 0, rows, columns].max().item() for columns in windows] for rows in windows]
    assert MaxPoolBlock(layer)(x)[0, 0].tolist() == expected


def test_a_one_channel_network_turns_rgb_grey():
    model = Network(parse_cfg(ZOO_CFG.replace("channels=3", "channels=1"), "grey.cfg")).eval()
    images = torch.rand(1, 3, 32, 48)
    grey = 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
    torch.testing.assert_close(model(images), model(grey.expand(-1, 3, -1, -1)))


@pytest.mark.parametrize("convert", [list, np.array, torch.tensor])
def test_anchors_are_taken_per_head_or_dealt_out_by_area(convert):
    expected = (((40, 40), (50, 50)), ((10, 10), (30, 20)))
    architecture = find_architecture("tiny")
    assert architecture.adapted(anchors=convert([(50, 50), (10, 10), (40, 40), (30, 20)])).spec.anchors == expected
    assert architecture.adapted(anchors=convert(expected)).spec.anchors == expected
    assert architecture.adapted(1, convert(expected)).convs[15].filters == 12


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"variant": "huge"}, "variant must be one of"),
        ({"num_classes": 0}, "number of classes"),
        ({"anchors": [(1, 2)] * 4}, "cannot share equally"),
        ({"names": ["a"]}, "1 names for 80 classes"),
        ({"input_size": 400}, "not a multiple of 32; the nearest is 384x384"),
    ],
)
def test_bad_arguments_are_named(arguments, cause):
    with pytest.raises(ValueError, match=cause), torch.device("meta"):
        yc.YOLOv3(**arguments)


@pytest.mark.parametrize("images", [torch.rand(3, 32, 32), torch.rand(1, 3, 30, 32), torch.zeros(1, 3, 32, 32).byte()])
def test_bad_images_are_named(zoo, images):
    with pytest.raises(ValueError, match="images must"):
        zoo(images)


def test_folding_leaves_the_model_alone(zoo):
    before = copy.deepcopy(zoo.state_dict())
    for parameter in zoo.folded().parameters():
        parameter.zero_()
    torch.testing.assert_close(zoo.state_dict(), before)


def test_a_network_survives_pickling_and_torch_export(zoo):
    images = torch.rand(2, 3, 32, 48)
    torch.testing.assert_close(pickle.loads(pickle.dumps(zoo))(images), zoo(images))
    program = torch.export.export(zoo, (images,))
    assert "yolo_cuda" not in " ".join(str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(images), zoo(images), rtol=1e-4, atol=1e-4)


def run_step(model, images, autocast=False):
    with torch.autocast("cpu", enabled=autocast):
        heads = model(images)
    sum(head.sin().sum() for head in heads).backward()
    return heads, [parameter.grad for parameter in model.parameters()], model.state_dict()


@pytest.mark.parametrize("training", [True, False])
def test_fused_blocks_equal_stock_layers(zoo, monkeypatch, training):
    model = zoo.double().train(training)
    model.blocks[10].eval()  # dropout
    stock, images = copy.deepcopy(model), torch.rand(3, 3, 32, 48, dtype=torch.float64)
    monkeypatch.setattr(blocks, "batch_norm_act", spy := Mock(wraps=blocks.batch_norm_act))
    fused = run_step(model, images)
    assert [call.args[3] is not None for call in spy.call_args_list] == [False] * 4 + [True]  # one takes a shortcut
    monkeypatch.setattr(blocks, "runs_fused", lambda _: False)
    torch.testing.assert_close(fused, run_step(stock, images))


def test_mixed_precision_keeps_float32_parameters(zoo):
    heads, grads, _ = run_step(zoo.train(), torch.rand(3, 3, 32, 48), autocast=True)
    assert {head.dtype for head in heads} == {torch.bfloat16}
    assert all(grad.dtype == torch.float32 and grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(model, backend="aot_eager", fullgraph=True),
        lambda model: lambda images: [head[0] for head in torch.vmap(model)(images[None])],
        torch.nn.SyncBatchNorm.convert_sync_batchnorm,
    ],
    ids=["compile", "vmap", "sync batch norm"],
)
def test_pytorchs_own_tools_get_stock_layers(zoo, wrap):
    images = torch.rand(2, 3, 32, 48)
    expected = zoo(images)
    torch.testing.assert_close(wrap(zoo)(images), expected, rtol=1e-4, atol=1e-4)
