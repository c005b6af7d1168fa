"""Pixels to boxes beside stock PyTorch, ONNX Runtime and OpenVINO."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import yolo_cuda as yc
from bench.case import COMPILED, DEVICE, ON_GPU, OURS, STOCK, STOCK_CHANNELS_LAST, Case, Work, compiled
from bench.stock import with_stock_layers
from tests import peers
from tests.conftest import find_real_data
from tests.fixtures.runtimes import in_onnxruntime
from yolo_cuda.media.photos import read_photo
from yolo_cuda.media.resizing import letterbox, resize
from yolo_cuda.utils.device import choose_precision

ONNX_RUNTIME, OPENVINO = "ONNX Runtime", "OpenVINO"
WEIGHTS = {"tiny": "yolov3-tiny.weights", "yolo-fastest": "yolo-fastest-1.1.weights"}
FRAMES = {"square": (720, 720), "16:9": (720, 1280)}


def network_and_photo(model):
    """The full model has random weights here, and so finds nothing."""
    folder = find_real_data() / "darknet"
    network = yc.load(folder / WEIGHTS[model]) if model in WEIGHTS else yc.YOLOv3(80, model).eval()
    return network, read_photo(folder / "images/dog.jpg")


def ours(network):
    detector = yc.Detector(network)
    return lambda photos: [result.scores for result in detector(photos)]


def against_pytorch(model, batch):
    """From 768x576 photos in memory to boxes on the host. All pad them only to the stride."""
    torch.backends.cudnn.benchmark = True
    (network, photo), dtype = network_and_photo(model), choose_precision(DEVICE)

    def stock(layout=torch.contiguous_format, wrap=lambda function: function):
        forward = wrap(with_stock_layers(network.folded()).to(DEVICE, dtype, memory_format=layout))
        suppress = peers.load("yolov5").non_max_suppression

        @torch.no_grad()
        def detect(photos):
            boxed = np.stack([letterbox(photo, network.input_size, stride=32)[0] for photo in photos])
            images = torch.from_numpy(boxed).to(DEVICE).permute(0, 3, 1, 2).to(dtype, memory_format=layout) / 255
            return [rows.cpu()[:, 4] for rows in suppress(yc.reference.decode(forward(images), network.spec))]

        return detect

    contenders = {
        OURS: lambda: ours(network),
        STOCK: stock,
        STOCK_CHANNELS_LAST: lambda: stock(torch.channels_last),
        COMPILED: lambda: stock(torch.channels_last, compiled),
    }
    return Work([([photo] * batch,)], contenders, tolerance=1e-2, images=batch)


def in_openvino(path):
    """At its quickest in float32: with a fixed batch, and without copies."""
    core = pytest.importorskip("openvino").Core()
    graph = core.read_model(path)
    graph.reshape([1, *graph.input().partial_shape.get_min_shape()[1:]])
    options = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "INFERENCE_PRECISION_HINT": "f32"}
    infer = partial(
        core.compile_model(graph, "CPU", options).create_infer_request().infer, share_inputs=True, share_outputs=True
    )
    return lambda images: [*map(torch.from_numpy, infer(images.numpy()).to_tuple())]


def against_runtimes(model, frame):
    """From a frame in memory to boxes. The runtimes get the square float32 graph, with our resizing and NMS around it.

    On a square frame all do the same work. What ours gains beyond that on 16:9 is less padding.
    """
    network, photo = network_and_photo(model)
    is_stretched = network.resize == "stretch"

    def exported(load):
        with tempfile.TemporaryDirectory() as folder:
            run = load(yc.export(network, Path(folder, "model.onnx"), raw=True)[0])

        def detect(photos):
            boxed, place = letterbox(photos[0], network.input_size, stretch=is_stretched)
            images = torch.from_numpy(boxed).permute(2, 0, 1).contiguous()[None].float().div_(255)
            (rows,) = yc.postprocess(run(images), network.spec, diou_beta=network.architecture.diou_beta).to_list()
            place.to_photo(rows[:, :4].numpy())
            return [rows[:, 4]]

        return detect

    contenders = {
        OURS: lambda: ours(network),
        ONNX_RUNTIME: lambda: exported(in_onnxruntime),
        OPENVINO: lambda: exported(in_openvino),
    }
    with_more_grey = () if is_stretched or frame == "square" else (ONNX_RUNTIME, OPENVINO)
    return Work([([resize(photo, FRAMES[frame])],)], contenders, incomparable=with_more_grey, tolerance=1e-3, images=1)


def cases():
    everyone = (OURS, STOCK, STOCK_CHANNELS_LAST, COMPILED)
    # On a CPU, compiling the full model takes many minutes.
    full = everyone if ON_GPU else everyone[:-1]
    for model, batch in (("tiny", 1), ("yolov3", 1), ("yolov3", 32) if ON_GPU else ("tiny", 8)):
        shape = {"model": model, "batch": batch}
        yield Case("detection", against_pytorch, everyone if model == "tiny" else full, shape)
    for model in () if ON_GPU else ("tiny", "yolov3", "yolo-fastest"):
        for frame in FRAMES:
            shape = {"model": model, "frame": frame}
            yield Case("detection, CPU runtimes", against_runtimes, (OURS, ONNX_RUNTIME, OPENVINO), shape)
