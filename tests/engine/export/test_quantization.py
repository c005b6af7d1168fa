import re
import shutil

import numpy as np
import onnx
import pytest
import torch

import yolo_cuda as yc
from tests.fixtures.runtimes import in_onnxruntime
from tests.models.support import as_batch
from yolo_cuda.engine.detection.onnx_file import read_export
from yolo_cuda.engine.detection.torch_heads import describe_model
from yolo_cuda.engine.export import trial
from yolo_cuda.engine.export.conditioning import Convolution, equalize, measure, pool_before_activating
from yolo_cuda.engine.export.onnx_graph import Graph
from yolo_cuda.engine.export.onnx_network import trace_network
from yolo_cuda.media.photos import read_photo
from yolo_cuda.models import Architecture, Network
from yolo_cuda.models.layers import Conv, MaxPool, Shortcut, Yolo

NAMES = ["circle", "square", "triangle"]


@pytest.fixture(scope="module")
def val_images(shapes):
    return as_batch(*map(read_photo, sorted(shapes.parent.glob("images/val/*"))))


@pytest.fixture(scope="module")
def model(val_images):
    """Random weights, with batch-norm statistics that keep the activations alive and channels of unequal loudness."""
    torch.manual_seed(0)
    stem = (Conv(16, 3, 1, 1), MaxPool(2, 2, 1), Conv(32, 3, 1, 1), MaxPool(2, 2, 1))
    block = (
        Conv(32, 1, 1, 0, activation="linear"),
        Conv(32, 3, 1, 1, groups=32),
        Shortcut(3),
        MaxPool(2, 1, 1),
        Conv(32, 3, 2, 1),
    )
    head = (Conv(32, 1, 1, 0, groups=2), Conv(8, 1, 1, 0, batch_norm=False, activation="linear"), Yolo(((16, 16),)))
    network = Network(Architecture((*stem, *block, *head), 3, (64, 64)), NAMES)
    network.conv_block(4).norm.weight.data = torch.logspace(-1.5, 0, 32)
    for index in list(network.architecture.convs)[:-1]:
        network.conv_block(index).norm.momentum = 1
    network(val_images)
    return network.eval().requires_grad_(False)


@pytest.fixture(scope="module")
def int8(model, shapes, tmp_path_factory):
    path = tmp_path_factory.mktemp("int8") / "a.onnx"
    return yc.export(model, path, raw=True, precision="int8", data=shapes, quiet=True)[0]


def test_int8_stays_close_to_float32_in_each_runtime(model, int8, val_images, runtime):
    (head,), (expected,) = runtime(int8)(val_images), model(val_images)
    spread = expected.std((0, 2, 3))
    assert ((head - expected).square().mean((0, 2, 3)).sqrt() < 0.08 * spread).all()


def test_all_but_the_first_and_the_last_convolution_are_int8(int8):
    onnx.checker.check_model(int8, full_check=True)
    graph = Graph(onnx.load(int8))
    in_float = [graph.constant(node.input[1]) is not None for node in graph.nodes if node.op_type == "Conv"]
    assert in_float == [True, *[False] * 5, True]
    assert {node.domain for node in graph.nodes} == {""}
    assert "Pad" not in {node.op_type for node in graph.nodes}


def test_a_convolution_of_two_sided_inputs_gets_unsigned_weights(int8):
    graph = Graph(onnx.load(int8))
    writers = graph.writers()
    weights = [writers[node.input[1]] for node in graph.nodes if node.op_type == "Conv" and node.input[1] in writers]
    assert [graph.constant(each.input[0]).dtype for each in weights] == ["int8", "int8", "uint8", "int8", "int8"]


def test_int8_of_a_model_that_stays_mostly_in_float(shapes, val_images, tmp_path):
    """So few constants are left after quantizing that counting them does not give the decode a free name."""
    torch.manual_seed(0)
    thin = [torch.nn.Conv2d(8, 8, 1) for _ in range(6)]
    wide = (torch.nn.Conv2d(8, 64, 1), torch.nn.Conv2d(64, 256, 3, 1, 1), torch.nn.Conv2d(256, 8, 1))
    module, spec = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 4, 4), *thin, *wide), yc.HeadSpec([[(9, 9)]], [4], 3)
    yc.export(module, tmp_path / "a.onnx", 64, nms=False, precision="int8", spec=spec, data=shapes, quiet=True)
    onnx.checker.check_model(tmp_path / "a.onnx", full_check=True)
    expected = yc.decode([module(val_images)], spec)
    torch.testing.assert_close(in_onnxruntime(tmp_path / "a.onnx")(val_images), [expected], rtol=0.01, atol=0.01)


def condition(graph, images):
    """Returns the graph's new outputs, and the convolutions whose weights have changed."""
    convolutions = Convolution.all_of(graph)
    before = [each.weight.copy() for each in convolutions]
    pool_before_activating(graph, in_float=[node.name for node in graph.nodes])
    equalize(graph, convolutions, measure(graph, [{"images": images.numpy()}]))
    for each in convolutions:
        each.store(graph)
    changed = [index for index, each in enumerate(convolutions) if not np.array_equal(each.weight, before[index])]
    return in_onnxruntime(graph.model.SerializeToString())(images), changed


def test_conditioning_changes_no_result(model, val_images):
    heads, changed = condition(trace_network(model, describe_model(model), torch.float32), val_images)
    torch.testing.assert_close(heads, model(val_images), rtol=1e-4, atol=1e-4)
    assert changed == list(range(7))


def test_no_gain_passes_a_shortcut_a_route_or_a_curved_activation(zoo, zoo_onnx):
    images = torch.rand(2, 3, 32, 48)
    heads, changed = condition(Graph(read_export(zoo_onnx).network), images)
    torch.testing.assert_close(heads, zoo(images), rtol=1e-4, atol=1e-3)
    assert changed == []


def test_bias_correction_keeps_the_mean_output():
    weight = np.random.default_rng(0).normal(size=(4, 3, 3, 3)).astype(np.float32)
    convolution, mean = Convolution(None, weight, np.zeros(4, np.float32), groups=2), np.arange(6, dtype=np.float32)
    convolution.correct_bias(mean, 127)
    scales = torch.from_numpy(np.abs(weight).max((1, 2, 3)) / 127)
    rounded = torch.fake_quantize_per_channel_affine(
        torch.from_numpy(weight), scales, torch.zeros(4).int(), 0, -127, 127
    )
    flat = torch.from_numpy(mean).view(1, 6, 1, 1).expand(1, 6, 3, 3)
    corrected = torch.conv2d(flat, rounded, torch.from_numpy(convolution.bias), groups=2)
    torch.testing.assert_close(corrected, torch.conv2d(flat, torch.from_numpy(weight), groups=2), rtol=0, atol=1e-4)


def test_export_calibrates_on_training_photos_and_prints_both_scores(run, model, shapes, tmp_path, monkeypatch):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    calibrated = []
    monkeypatch.setattr(trial, "read_photo", lambda path: calibrated.append(path.parent.name) or read_photo(path))
    yc.save(model, "a.safetensors")
    status, out, err = run(
        "export", "--weights", "a.safetensors", "--out", "a.onnx", "--precision", "int8", "--data", data
    )
    assert (status, calibrated) == (0, ["train"] * 22), err
    figures = r"\s+0\.\d{3}\s+0\.\d{3}\s+\d+\.\d\n"
    assert re.fullmatch(
        rf"\s+AP50\s+AP\s+ms a photo\nthe model, in PyTorch{figures}a.onnx, int8{figures}wrote .*\n", out
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["yolov3-tiny.weights", "yolo-fastest-1.1.weights"])
def test_int8_loses_little_ap_on_real_photos(real_data, tmp_path, name):
    model, data = yc.load(real_data / "darknet" / name), real_data / "coco_sample"
    yc.export(model, tmp_path / "a.onnx", nms=False, precision="int8", data=data, quiet=True)
    before, after = (
        yc.evaluate(each, data, size=model.input_size, device="cpu") for each in (model, tmp_path / "a.onnx")
    )
    assert after["AP"] >= before["AP"] - 0.01
