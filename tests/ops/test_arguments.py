"""Wrong arguments get an error that names them and what was expected."""

import numpy as np
import pytest
import torch

import yolo_cuda as yc
from tests.cases import make_boxes, make_heads, small_spec

SPEC = small_spec()
MODULES = pytest.mark.parametrize("module", [yc, yc.reference], ids=["kernels", "reference"])


@MODULES
@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (lambda heads: heads[0], TypeError, "heads must be a list"),
        (lambda heads: heads[:2], ValueError, "heads must hold 3 tensors"),
        (lambda heads: heads[::-1], ValueError, "order of spec.strides"),
        (lambda heads: [heads[0], heads[1][:, :-1], heads[2]], ValueError, r"heads\[1\].*expected \[B, 24, gh, gw\]"),
        (lambda heads: [torch.zeros(2, 2, 3, 3, 8), *heads[1:]], ValueError, r"heads\[0\].*\[B, 3, gh, gw, 8\]"),
        (lambda heads: [*heads[:2], heads[2][:1]], ValueError, r"heads\[2\] has batch size 1, expected 2"),
        (
            lambda heads: [*heads[:2], heads[2].half()],
            TypeError,
            r"heads\[2\] is torch.float16, expected torch.float32",
        ),
        (lambda heads: [*heads[:2], heads[2].to("meta")], ValueError, r"heads\[2\] is on meta, expected cpu"),
        (lambda heads: [head.long() for head in heads], TypeError, r"heads\[0\] must be float32"),
        (lambda heads: [head.numpy() for head in heads], TypeError, r"heads\[0\] must be a tensor"),
        (lambda heads: [head[:, :, :0] for head in heads], ValueError, "at least one cell"),
    ],
)
def test_heads(module, spoil, error, message):
    heads = spoil(make_heads(SPEC))
    for function in (
        module.decode,
        module.postprocess,
        lambda heads, spec: module.YoloLoss(spec)(heads, torch.zeros(0, 6)),
    ):
        with pytest.raises(error, match=message):
            function(heads, SPEC)


@MODULES
@pytest.mark.parametrize(
    ("targets", "error", "message"),
    [
        (torch.zeros(3, 5), ValueError, r"targets has shape \[3, 5\], expected \[T, 6\]"),
        (torch.zeros(3, 6, dtype=torch.int64), TypeError, "targets must be float32"),
        (np.zeros((3, 6)), TypeError, "targets must be a tensor"),
        (torch.zeros(3, 6, device="meta"), ValueError, "targets is on meta"),
    ],
)
def test_targets(module, targets, error, message):
    with pytest.raises(error, match=message):
        module.YoloLoss(SPEC)(make_heads(SPEC), targets)


@MODULES
def test_boxes(module):
    boxes, scores = make_boxes(5)
    with pytest.raises(ValueError, match=r"boxes has shape \[5, 3\]"):
        module.nms(boxes[:, :3], scores, 0.5)
    with pytest.raises(ValueError, match=r"scores has shape \[4\], expected \[5\]"):
        module.nms(boxes, scores[:4], 0.5)
    with pytest.raises(ValueError, match="idxs is on meta"):
        module.batched_nms(boxes, scores, scores.to("meta"), 0.5)
    with pytest.raises(TypeError, match="idxs must be a tensor"):
        module.batched_nms(boxes, scores, None, 0.5)


@MODULES
@pytest.mark.parametrize(
    "options",
    [{"conf_thres": 25}, {"iou_thres": torch.nan}, {"max_det": -1}, {"classes": [3]}, {"classes": ["dog"]}],
    ids=str,
)
def test_postprocess_options(module, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        module.postprocess(make_heads(SPEC), SPEC, **options)


@pytest.mark.parametrize("classes", [1, (1,), {1}, np.array([1]), torch.tensor([1]), torch.tensor(1.0)], ids=str)
def test_forms_of_classes(classes):
    assert yc.postprocess(make_heads(SPEC), SPEC, classes=classes).labels.unique().tolist() == [-1, 1]


@pytest.mark.parametrize(
    "options",
    [{"box_loss": "l1"}, {"ignore_scope": "all"}, {"focal_gamma": -1}, {"focal_alpha": 2}, {"box_weight": torch.inf}],
    ids=str,
)
def test_loss_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        yc.YoloLoss(SPEC, **options)


@pytest.mark.parametrize(
    "changes",
    [
        {"anchors": [(1, 2)]},
        {"anchors": [[]]},
        {"anchors": [[(1, 0)]]},
        {"anchors": [[(1, 2)]] * 2},
        {"strides": [8] * 6},
        {"strides": [-8]},
        {"num_classes": 0},
        {"scale_xy": (1, 2)},
        {"wh": "log"},
    ],
    ids=str,
)
def test_spec(changes):
    with pytest.raises(ValueError, match=next(iter(changes))):
        yc.HeadSpec(**{"anchors": [[(1, 2)]], "strides": [8], "num_classes": 1} | changes)


@pytest.mark.parametrize("array", [np.array, torch.tensor])
def test_spec_from_arrays(array):
    spec = yc.HeadSpec(array([[(1, 2)]]), array([8.0]), array(3), array(2.0))
    assert spec == yc.HeadSpec([[(1, 2)]], [8], 3, (2.0,))


def test_other_devices_are_refused():
    with pytest.raises(ValueError, match="run on cpu and cuda"):
        yc.decode(make_heads(SPEC, device="meta"), SPEC)


def test_limits():
    spec, head = yc.HeadSpec([[(1, 1)]], [1], 1), torch.zeros(1, 6, 1, 1)
    with pytest.raises(ValueError, match="anchors in one batch"):
        yc.postprocess([head.expand(2, 6, 2**15, 2**15)], spec)
    with pytest.raises(ValueError, match="rows times classes"):
        yc.non_max_suppression(torch.zeros(1, 1, 1).expand(1, 2**21, 5 + 2**10))
