"""Pixels to boxes beside stock PyTorch."""

import cv2
import numpy as np
import torch

import yolo_cuda as yc
from bench.case import COMPILED, DEVICE, ON_GPU, OURS, SIZE, STOCK, STOCK_CHANNELS_LAST, Case, Work, compiled
from bench.stock import with_stock_layers
from tests import peers
from tests.conftest import find_real_data
from yolo_cuda.media.images import read_photo
from yolo_cuda.utils.device import choose_precision


def detection(model, batch):
    """From 768x576 photos in memory to boxes on the host. Only yolov3-tiny has real weights here."""
    torch.backends.cudnn.benchmark = True
    folder = find_real_data() / "darknet"
    network = yc.load(folder / "yolov3-tiny.weights") if model == "tiny" else yc.YOLOv3(80, model).eval()
    photos, dtype = [read_photo(folder / "images/dog.jpg")] * batch, choose_precision(DEVICE)

    def ours():
        detector = yc.Detector(network)
        return lambda photos: [result.scores for result in detector(photos)]

    def stock(layout=torch.contiguous_format, wrap=lambda function: function):
        forward = wrap(with_stock_layers(network.folded()).to(DEVICE, dtype, memory_format=layout))
        suppress = peers.load("yolov5").non_max_suppression

        @torch.no_grad()
        def detect(photos):
            resized = [cv2.resize(photo, (SIZE, 312)) for photo in photos]
            boxed = np.stack(
                [cv2.copyMakeBorder(photo, 52, 52, 0, 0, cv2.BORDER_CONSTANT, value=(128,) * 3) for photo in resized]
            )
            images = torch.from_numpy(boxed).to(DEVICE).permute(0, 3, 1, 2).to(dtype, memory_format=layout) / 255
            return [rows.cpu()[:, 4] for rows in suppress(yc.reference.decode(forward(images), network.spec))]

        return detect

    contenders = {
        OURS: ours,
        STOCK: stock,
        STOCK_CHANNELS_LAST: lambda: stock(torch.channels_last),
        COMPILED: lambda: stock(torch.channels_last, compiled),
    }
    return Work([(photos,)], contenders, tolerance=1e-2, images=batch)


def cases():
    everyone = (OURS, STOCK, STOCK_CHANNELS_LAST, COMPILED)
    # On a CPU, compiling the full model takes many minutes.
    full = everyone if ON_GPU else everyone[:-1]
    for model, batch in (("tiny", 1), ("yolov3", 1), ("yolov3", 32) if ON_GPU else ("tiny", 8)):
        yield Case("detection", detection, everyone if model == "tiny" else full, {"model": model, "batch": batch})
