import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import yolo_cuda as yc
from tests.models.support import ZOO_CFG, ZOO_NAMES, ZOO_WEIGHTS, as_batch, assert_same_model
from yolo_cuda.engine.export import export
from yolo_cuda.media.images import letterbox
from yolo_cuda.models import Network
from yolo_cuda.weights.cfg.reader import parse_cfg


def run_onnx(path, images):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return [torch.from_numpy(output) for output in session.run(None, {"images": images.numpy()})]


def assert_reproduces(path, detector, images):
    boxes, scores, labels, counts = run_onnx(path, images)
    expected, width = detector.run_batch(images), scores.shape[1]
    assert counts.equal(expected.counts)
    assert labels.equal(expected.labels[:, :width])
    torch.testing.assert_close(scores, expected.scores[:, :width], rtol=0, atol=1e-4)
    torch.testing.assert_close(boxes, expected.boxes[:, :width], rtol=1e-3, atol=1e-2)
    return counts


def test_onnxruntime_reproduces_the_detector_on_real_photos(run, darknet):
    weights = darknet / "yolov3-tiny.weights"
    assert run("export", "--weights", weights, "--out", "tiny.onnx")[0] == 0
    results = yc.Detector(weights, device="cpu")(darknet / "images")
    images, places = zip(*(letterbox(result.image, (416, 416)) for result in results), strict=True)
    outputs = run_onnx("tiny.onnx", as_batch(*images))
    for result, place, boxes, scores, labels, count in zip(results, places, *outputs, strict=True):
        assert labels[:count].equal(result.labels)
        np.testing.assert_allclose(scores[:count], result.scores, atol=1e-4)
        np.testing.assert_allclose(place.to_photo(boxes[:count].numpy()), result.boxes, atol=0.05)


@pytest.mark.parametrize("wh", ["exp", "square"])
@pytest.mark.parametrize(
    "options",
    [{}, {"max_det": 5}, {"conf_thres": 0, "max_det": 1000}, {"conf_thres": 1}, {"iou_thres": 0}, {"size": (40, 24)}],
    ids=str,
)
def test_the_graph_follows_postprocess(zoo, tmp_path, options, wh):
    model = Network.from_state(replace(zoo.architecture, wh=wh), zoo.state_dict(), None)
    export(model, tmp_path / "a.onnx", **options)
    detector = yc.Detector(model, device="cpu", **options)
    for batch in (1, 3):
        images = torch.rand(batch, 3, *detector.size, generator=torch.Generator().manual_seed(0))
        assert assert_reproduces(tmp_path / "a.onnx", detector, images).all() == (options != {"conf_thres": 1})


def test_ties_go_to_the_first_row_and_class(zoo, tmp_path):
    for conv in zoo.head_convs():
        conv.weight.data.zero_()
        conv.bias.data.zero_()
    options = {"conf_thres": 0.1, "max_det": 40, "iou_thres": 0.31}
    export(zoo, tmp_path / "a.onnx", **options)
    assert (
        assert_reproduces(tmp_path / "a.onnx", yc.Detector(zoo, device="cpu", **options), torch.rand(1, 3, 32, 48))
        == 40
    )


def test_raw_heads_and_metadata(run, zoo):
    assert run("export", "--weights", ZOO_WEIGHTS, "--out", "raw.onnx", "--raw", "--size", "16x64")[0] == 0
    images = torch.rand(2, 3, 16, 64)
    torch.testing.assert_close(run_onnx("raw.onnx", images), zoo(images), rtol=1e-4, atol=1e-3)
    graph = onnx.load("raw.onnx")
    metadata = {entry.key: json.loads(entry.value) for entry in graph.metadata_props}
    assert (metadata["names"], yc.HeadSpec(**metadata["spec"])) == (ZOO_NAMES, zoo.spec)
    assert {node.domain for node in graph.graph.node} == {""}


def test_a_one_channel_network_still_takes_rgb(tmp_path):
    model = Network(parse_cfg(ZOO_CFG.replace("channels=3", "channels=1"), "grey.cfg")).eval()
    export(model, tmp_path / "a.onnx", raw=True)
    images = torch.rand(1, 3, 32, 48)
    torch.testing.assert_close(run_onnx(tmp_path / "a.onnx", images), model(images))


def test_conversion_there_and_back_loses_nothing(run, zoo):
    assert run("export", "--weights", ZOO_WEIGHTS, "--out", "a.safetensors")[0] == 0
    status, out, _ = run("export", "--weights", "a.safetensors", "--out", "new/b.weights")
    assert (status, [line.split()[1] for line in out.splitlines()]) == (
        0,
        ["new/b.weights", "new/b.cfg", "new/b.names"],
    )
    assert Path("new/b.weights").read_bytes() == ZOO_WEIGHTS.read_bytes()
    assert_same_model(yc.load("new/b.weights"), zoo)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(["zoo.weights"], "one of the inputs"), (["a.pt"], "must end in"), (["a.weights", "--raw"], ".onnx files only")],
)
def test_bad_exports_are_refused(run, zoo_copy, arguments, cause):
    status, _, err = run("export", "--weights", zoo_copy, "--out", *arguments)
    assert (status, cause in err) == (1, True)
