"""NMS, post-processing and their adapters."""

from functools import partial

import numpy as np
import pytest
import torch

import yolo_cuda as yc
from bench.case import (
    DEVICE,
    EAGER,
    ON_GPU,
    OURS,
    TORCHVISION,
    YOLOV5,
    Work,
    around,
    group,
    height_and_width,
    rotation,
)
from tests import peers
from tests.cases import in_layout, make_boxes, make_heads
from tests.conftest import find_real_data
from tests.rotated_cases import make_rotated_boxes, make_rotated_prediction
from yolo_cuda.compat import pytorchyolo, ultralytics, yolov5
from yolo_cuda.ops.suppression import nms_rotated

ULTRALYTICS = "ultralytics"


def nms(boxes, arrangement="clustered", classes=None):
    torchvision = pytest.importorskip("torchvision")

    def make():
        corners, scores = make_boxes(boxes, arrangement, DEVICE)
        labels = () if classes is None else (torch.randint(classes, (boxes,), device=DEVICE),)
        return (corners * 4).round() / 4, scores, *labels, 0.5  # quarters survive torchvision's class offsets

    name = "nms" if classes is None else "batched_nms"
    contenders = {OURS: lambda: getattr(yc, name), TORCHVISION: lambda: getattr(torchvision.ops, name)}
    return Work(rotation(make, most=64 if boxes <= 1000 else 2), contenders, tolerance=0)


def diou_nms(boxes):
    """No library has Darknet's rule. torchvision's plain NMS, which does less, is there for scale."""
    contenders = {
        OURS: lambda: partial(yc.nms, diou_beta=0.6),
        EAGER: lambda: partial(yc.reference.nms, diou_beta=0.6),
        TORCHVISION: lambda: pytest.importorskip("torchvision").ops.nms,
    }
    inputs = rotation(lambda: (*make_boxes(boxes, device=DEVICE), 0.45), most=64 if boxes <= 1000 else 2)
    return Work(inputs, contenders, incomparable=(TORCHVISION,), tolerance=0)


def rotated_nms(boxes, arrangement="clustered"):
    def original():
        package = peers.load(ULTRALYTICS)
        return partial(package.TorchNMS.fast_nms, iou_func=package.batch_probiou)

    inputs = rotation(lambda: (*make_rotated_boxes(boxes, arrangement, DEVICE), 0.7), most=64 if boxes <= 1000 else 2)
    return Work(inputs, {OURS: lambda: nms_rotated, ULTRALYTICS: original}, tolerance=0)


def rotated_adapter(batch, rows):
    """DOTA's 15 classes at the settings of validation, which give about 5 candidates a row."""
    options = {"conf_thres": 0.001, "iou_thres": 0.7, "nc": 15, "multi_label": True, "rotated": True}
    contenders = {
        OURS: lambda: partial(ultralytics.non_max_suppression, **options),
        ULTRALYTICS: lambda: partial(peers.load(ULTRALYTICS).non_max_suppression, **options),
    }
    return Work(rotation(lambda: (make_rotated_prediction(batch, rows, 15, DEVICE),)), contenders, best_scores)


def detection_heads(batch, size=416, classes=80, source="synthetic", dtype=torch.float32, layout="nchw"):
    """The stored heads of yolov3-tiny on a photo, or ones with some 15 candidates at 0.25 and 19,000 at 0.001."""
    if source == "real":
        spec = yc.load(find_real_data() / "darknet/yolov3-tiny.weights").spec
        stored = np.load(find_real_data() / "darknet/expected/yolov3-tiny.npz")
        heads = [torch.from_numpy(stored[name]).repeat(batch, 1, 1, 1).to(DEVICE, dtype) for name in ("head0", "head1")]
        return spec, heads
    spec = yc.HeadSpec.yolov3(classes)
    centre, spread = (
        torch.tensor([0, 0, 0, 0, -8.5] + [-5.5] * classes),
        torch.tensor([1, 1, 0.5, 0.5, 3] + [2] * classes),
    )
    heads = make_heads(spec, batch, height_and_width(size), layout="5d")
    return spec, [in_layout((head * spread + centre).to(DEVICE, dtype), layout) for head in heads]


def best_scores(detections):
    """The originals round coordinates, so far down a list the two may differ by a box."""
    images = detections.to_list() if isinstance(detections, yc.Detections) else detections
    return [rows[:20, 4].float().cpu() for rows in images]


def postprocess(conf, **shape):
    spec = detection_heads(**shape | {"batch": 1})[0]
    options = {"conf_thres": conf, "multi_label": conf < 0.01}

    def original():
        suppress = peers.load("yolov5").non_max_suppression
        return lambda heads: suppress(yc.reference.decode(heads, spec), **options)

    contenders = {OURS: lambda: partial(yc.postprocess, spec=spec, **options), YOLOV5: original}
    return Work(rotation(lambda: detection_heads(**shape)[1:]), contenders, best_scores, capturable=(OURS,))


def nms_adapter(package, conf, **shape):
    def make():
        spec, heads = detection_heads(**shape)
        rows = yc.decode(heads, spec)
        if package == "ultralytics":
            rows = torch.cat((rows[..., :4], rows[..., 5:] * rows[..., 4:5]), dim=2).transpose(1, 2).contiguous()
        return (rows,)

    options = {"conf_thres": conf} | ({} if package == "pytorchyolo" else {"multi_label": conf < 0.01})
    adapter = {"yolov5": yolov5, "ultralytics": ultralytics, "pytorchyolo": pytorchyolo}[package]
    contenders = {
        OURS: lambda: partial(adapter.non_max_suppression, **options),
        package: lambda: partial(peers.load(package).non_max_suppression, **options),
    }
    return Work(rotation(make), contenders, best_scores)


def cases():
    counts = [{"boxes": count} for count in (100, 1000, 10_000)]
    arranged = [{"boxes": count, "arrangement": kind} for kind in ("scattered", "alike") for count in (1000, 30_000)]
    yield from group("nms", nms, (TORCHVISION,), counts, [{"boxes": 10}, {"boxes": 100_000}, *arranged])
    # torchvision would need 125 GB on a GPU, and the better part of an hour on a CPU.
    yield from group("nms", nms, (), [], [{"boxes": 10**6, "arrangement": kind} for kind in ("clustered", "scattered")])
    by_class = [{"boxes": count, "classes": 80} for count in (1000, 10_000, 100, 100_000)]
    yield from group("batched_nms", nms, (TORCHVISION,), by_class[:2], by_class[2:])
    yield from group("DIoU nms", diou_nms, (EAGER, TORCHVISION), counts[1:2], [counts[0], counts[2]])
    # ultralytics needs some 25 bytes for each pair of boxes.
    other_rotated = [counts[0], {"boxes": 1000, "arrangement": "scattered"}, {"boxes": 1000, "arrangement": "alike"}]
    yield from group("nms_rotated", rotated_nms, (ULTRALYTICS,), [counts[1], {"boxes": 5000}], other_rotated)
    yield from group("nms_rotated", rotated_nms, (), [], [{"boxes": 100_000}])
    obb = [{"batch": 1, "rows": 200}, {"batch": 4, "rows": 800}]
    yield from group("ultralytics rotated NMS", rotated_adapter, (ULTRALYTICS,), obb[:1], obb[1:])

    detection = [{"batch": batch, "conf": conf} for batch in (1, 32 if ON_GPU else 8) for conf in (0.25, 0.001)]
    real = [shape | {"source": "real"} for shape in detection]
    yield from group("postprocess", postprocess, (YOLOV5,), detection, [*real, *around({"batch": 2, "conf": 0.25})])
    for package in ("yolov5", "ultralytics", "pytorchyolo"):
        headline, wide = (detection, real) if package == "yolov5" else (detection[:1], detection[1:] + real[:1])
        yield from group(f"{package} NMS", partial(nms_adapter, package), (package,), headline, wide)
