import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import yolo_cuda as yc
from tests.fixtures.runtimes import in_onnxruntime
from tests.models.support import ZOO_CFG, ZOO_NAMES, ZOO_WEIGHTS, as_batch, assert_same_model, refusal
from yolo_cuda.engine.detection.onnx_file import read_export
from yolo_cuda.engine.export import export
from yolo_cuda.engine.export.onnx_detections import end_in_detections, end_in_rows
from yolo_cuda.engine.export.onnx_graph import Graph
from yolo_cuda.media.resizing import letterbox
from yolo_cuda.models import Network
from yolo_cuda.weights.cfg.reader import parse_cfg

IMAGES = torch.rand(3, 3, 32, 48, generator=torch.Generator().manual_seed(0))


class OwnModule(nn.Module):
    """With constants that are no buffers, batch norm, a linear layer, and one head of each shape."""

    def __init__(self):
        super().__init__()
        self.mean = torch.full((3, 1, 1), 0.5)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 3, 4, 1), nn.BatchNorm2d(8), nn.ReLU())
        self.coarse, self.fine = nn.Conv2d(8, 7, 2, 2), nn.Linear(8, 14)

    def forward(self, images):
        features = self.body(images - self.mean)
        fine = self.fine(features.movedim(1, 3) * torch.ones(8))
        return self.coarse(features), fine.unflatten(3, (2, 7)).movedim(3, 1)


OWN_SPEC = yc.HeadSpec([[(20, 20)], [(5, 8), (8, 5)]], (8, 4), 2)


def with_ending(path, end, *arguments, wh="exp"):
    """The same network with another ending, which saves tracing it again."""
    network, info, _ = read_export(path)
    spec = yc.HeadSpec(info.spec.anchors, info.spec.strides, info.spec.num_classes, info.spec.scale_xy, wh)
    end(Graph(network), replace(info, spec=spec), *arguments)
    onnx.checker.check_model(network, full_check=True)
    return network.SerializeToString(), spec


def assert_same_detections(outputs, expected):
    boxes, scores, labels, counts = outputs
    width = scores.shape[1]
    assert counts.equal(expected.counts)
    assert labels.equal(expected.labels[:, :width])
    torch.testing.assert_close(scores, expected.scores[:, :width], rtol=0, atol=1e-4)
    torch.testing.assert_close(boxes, expected.boxes[:, :width], rtol=1e-3, atol=1e-2)


def test_onnxruntime_reproduces_the_detector_on_real_photos(run, darknet):
    weights = darknet / "yolov3-tiny.weights"
    assert run("export", "--weights", weights, "--out", "tiny.onnx")[0] == 0
    results = yc.Detector(weights, (416, 416), device="cpu")(darknet / "images")
    images, places = zip(*(letterbox(result.image, (416, 416)) for result in results), strict=True)
    outputs = in_onnxruntime("tiny.onnx")(as_batch(*images))
    for result, place, boxes, scores, labels, count in zip(results, places, *outputs, strict=True):
        assert labels[:count].equal(result.labels)
        np.testing.assert_allclose(scores[:count], result.scores, atol=1e-4)
        np.testing.assert_allclose(place.to_photo(boxes[:count].numpy()), result.boxes, atol=0.05)
    assert "official" in read_export(Path("tiny.onnx")).info.metadata


def test_each_runtime_gives_the_boxes_of_postprocess(zoo, zoo_onnx, runtime):
    expected = yc.postprocess(zoo(IMAGES), zoo.spec, 0.3, 0.2, 3)
    assert expected.counts.all()
    assert_same_detections(runtime(zoo_onnx)(IMAGES), expected)


@pytest.mark.parametrize("wh", ["exp", "square"])
@pytest.mark.parametrize(
    "thresholds", [(0.25, 0.45, 300), (0.25, 0.45, 5), (0, 0.45, 1000), (1, 0.45, 300), (0.25, 0, 300)], ids=str
)
def test_the_graph_follows_postprocess(zoo, zoo_onnx, thresholds, wh):
    graph, spec = with_ending(zoo_onnx, end_in_detections, *thresholds, wh=wh)
    for images in (IMAGES[:1], IMAGES):
        expected = yc.postprocess(zoo(images), spec, *thresholds)
        assert expected.counts.all() == (thresholds[0] < 1)
        assert_same_detections(in_onnxruntime(graph)(images), expected)


@pytest.mark.parametrize("wh", ["exp", "square"])
def test_rows_follow_decode(zoo, zoo_onnx, wh):
    graph, spec = with_ending(zoo_onnx, end_in_rows, wh=wh)
    torch.testing.assert_close(in_onnxruntime(graph)(IMAGES), [yc.decode(zoo(IMAGES), spec)], rtol=1e-3, atol=1e-3)


def test_ties_go_to_the_first_row_and_class(zoo, tmp_path):
    for conv in zoo.head_convs():
        conv.weight.data.zero_()
        conv.bias.data.zero_()
    export(zoo, tmp_path / "a.onnx", None, False, 0.1, 0.31, 40)
    expected = yc.postprocess(zoo(IMAGES), zoo.spec, 0.1, 0.31, 40)
    assert (expected.counts == 40).all()
    assert_same_detections(in_onnxruntime(tmp_path / "a.onnx")(IMAGES), expected)


def test_raw_heads_and_metadata(run, zoo):
    options = ("--raw", "--size", "16x64", "--resize", "stretch")
    assert run("export", "--weights", ZOO_WEIGHTS, "--out", "raw.onnx", *options)[0] == 0
    images = torch.rand(2, 3, 16, 64)
    torch.testing.assert_close(in_onnxruntime("raw.onnx")(images), zoo(images), rtol=1e-4, atol=1e-3)
    graph = onnx.load("raw.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert (metadata["names"], yc.HeadSpec(**metadata["spec"]), metadata["resize"]) == (ZOO_NAMES, zoo.spec, "stretch")
    assert {node.domain for node in graph.graph.node} == {""}


def test_the_file_is_valid_and_tells_nothing_of_this_machine(zoo_onnx):
    onnx.checker.check_model(zoo_onnx, full_check=True)
    assert b".py" not in zoo_onnx.read_bytes()


def test_a_one_channel_network_still_takes_rgb(run):
    model = Network(parse_cfg(ZOO_CFG.replace("channels=3", "channels=1"), "grey.cfg")).eval()
    yc.save(model, "grey.safetensors")
    assert run("export", "--weights", "grey.safetensors", "--out", "a.onnx", "--no-nms")[0] == 0
    torch.testing.assert_close(in_onnxruntime("a.onnx")(IMAGES), [yc.decode(model(IMAGES), model.spec)])


def test_diou_nms_is_left_to_the_reader_with_a_warning(zoo, tmp_path):
    zoo.architecture = replace(zoo.architecture, nms_kind="diounms", beta_nms=0.3)
    with pytest.warns(UserWarning, match="ONNX has no DIoU NMS"):
        export(zoo, tmp_path / "a.onnx")
    plain = in_onnxruntime(tmp_path / "a.onnx")(IMAGES)
    expected = yc.postprocess(zoo(IMAGES), zoo.spec, diou_beta=0.3)
    assert_same_detections(plain, yc.postprocess(zoo(IMAGES), zoo.spec))
    assert yc.Detector(tmp_path / "a.onnx", device="cpu").run_batch(IMAGES).counts.equal(expected.counts)
    assert not plain[3].equal(expected.counts)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("float16", 5e-3)])
def test_a_module_of_ones_own(tmp_path, precision, tolerance):
    module = OwnModule().to(memory_format=torch.channels_last)
    export(module, tmp_path / "a.onnx", (32, 48), nms=False, precision=precision, spec=OWN_SPEC, names=["a", "b"])
    assert (module.training, module.fine.weight.dtype) == (True, torch.float32)
    expected = yc.decode(module.eval()(IMAGES), OWN_SPEC)
    torch.testing.assert_close(in_onnxruntime(tmp_path / "a.onnx")(IMAGES), [expected], rtol=tolerance, atol=tolerance)
    assert yc.Detector(tmp_path / "a.onnx", device="cpu").names == ["a", "b"]
    kinds = {tensor.data_type for tensor in onnx.load(tmp_path / "a.onnx").graph.initializer if len(tensor.dims) == 4}
    assert kinds == {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(precision))}


def test_what_cannot_be_exported_is_refused(zoo, tmp_path):
    swapped = yc.HeadSpec(OWN_SPEC.anchors, (4, 8), 2)
    assert "strides" in refusal(export, OwnModule(), tmp_path / "a.onnx", 32, spec=swapped)
    assert "as .onnx" in refusal(export, OwnModule(), tmp_path / "a.weights", spec=OWN_SPEC)
    zoo.head_convs()[0].weight.data[0] = 1e5
    assert "overflow float16" in refusal(export, zoo, tmp_path / "a.onnx", precision="float16")
    module = OwnModule()
    module.body[1].running_var[0] = 1e5
    message = refusal(export, module, tmp_path / "a.onnx", 32, precision="float16", spec=OWN_SPEC)
    assert "body.1.running_var overflow float16" in message
    assert not list(tmp_path.iterdir())


def test_conversion_there_and_back_loses_nothing(run, zoo):
    assert run("export", "--weights", ZOO_WEIGHTS, "--out", "a.safetensors")[0] == 0
    status, out, _ = run("export", "--weights", "a.safetensors", "--out", "new/b.weights")
    assert (status, [line.split()[1] for line in out.splitlines()]) == (
        0,
        ["new/b.weights", "new/b.cfg", "new/b.names"],
    )
    assert Path("new/b.weights").read_bytes() == ZOO_WEIGHTS.read_bytes()
    assert_same_model(yc.load("new/b.weights"), zoo)


@pytest.mark.parametrize("name", ["a.weights", "a.safetensors"])
def test_size_and_resize_change_the_export_and_not_the_model(zoo, tmp_path, name):
    zoo.metadata = {"best_conf": 0.4}
    export(zoo, tmp_path / name, 64, resize="stretch")
    exported = yc.load(tmp_path / name)
    assert (exported.input_size, exported.resize, exported.metadata) == ((64, 64), "stretch", zoo.metadata)
    assert (zoo.input_size, zoo.resize) == ((32, 48), "letterbox")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["zoo.weights"], "one of the inputs"),
        (["a.pt"], "must end in"),
        (["a.weights", "--raw"], ".onnx files only"),
        (["a.weights", "--no-nms"], ".onnx files only"),
        (["a.safetensors", "--precision", "float16"], ".onnx files only"),
        (["a.onnx", "--raw", "--no-nms"], "choose one"),
        (["a.onnx", "--precision", "int4"], "float32, float16, int8"),
        (["a.onnx", "--precision", "int8"], "--data"),
        (["a.onnx", "--resize", "crop"], "letterbox or stretch"),
    ],
)
def test_bad_exports_are_refused(run, zoo_copy, arguments, cause):
    status, _, err = run("export", "--weights", zoo_copy, "--out", *arguments)
    assert (status, cause in err) == (1, True)
