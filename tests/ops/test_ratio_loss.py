from dataclasses import replace

import pytest
import torch

import yolo_cuda as yc
from tests.cases import DTYPES, as_float64, assert_grads_close, make_heads, make_targets, small_spec, yolov5_model
from yolo_cuda.common.loss_options import RatioRecipe
from yolo_cuda.ops.loss import ratio_loss

RECIPE = RatioRecipe(
    2.0, "square", True, 4.0, 1e-7, (4.0, 1.0, 0.4), box_gain=5.0, obj_gain=30.0, cls_gain=20.0, total_gain=2.0
)
CHANGES = [
    {"neighbours": False},
    {"ratio_limit": 2.0},
    {"focal_gamma": 1.5},
    {"obj_positive_weight": 1.7, "cls_positive_weight": 0.6},
    {"positive_target": 0.95, "negative_target": 0.05, "focal_gamma": 2.0},
    {"iou_share": 0.4},
    {"best_iou_wins": True},
]


def check(heads, targets, spec, recipe=RECIPE):
    anchors = yolov5_model(spec).model[0].anchors
    device, exact_heads = heads[0].device, as_float64(heads)
    total, report = ratio_loss(heads, targets.to(device), anchors.to(device), spec.num_classes, recipe)
    exact_total, exact_report = yc.reference.ratio_loss(exact_heads, targets, anchors, spec.num_classes, recipe)
    assert not report.requires_grad
    torch.testing.assert_close(total.cpu().double(), exact_total, rtol=1e-5, atol=0)
    torch.testing.assert_close(report.cpu().double(), exact_report, rtol=1e-5, atol=0)
    grads = torch.autograd.grad(total * 0.7, heads)
    assert_grads_close(grads, torch.autograd.grad(exact_total * 0.7, exact_heads))
    return total, grads


@pytest.mark.parametrize("layout", ["5d", "channels_last"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts_and_dtypes(device, dtype, layout):
    spec = small_spec()
    check(make_heads(spec, device=device, dtype=dtype, layout=layout, grad=True), make_targets(spec, 12), spec)


@pytest.mark.parametrize("variant", [{}, {"scale_xy": 1.0, "wh": "exp"}], ids=["yolov5", "yolov3"])
@pytest.mark.parametrize("changes", CHANGES, ids=str)
def test_options(device, changes, variant):
    spec = small_spec()
    check(
        make_heads(spec, device=device, grad=True), make_targets(spec, 20), spec, replace(RECIPE, **changes, **variant)
    )


@pytest.mark.parametrize(("count", "classes"), [(0, 3), (5, 1), (5, 80), (257, 2)])
def test_sizes(device, count, classes):
    spec = small_spec(classes)
    check(make_heads(spec, device=device, grad=True), make_targets(spec, count), spec)


def test_centres_on_cell_edges(device):
    spec = small_spec()
    targets = make_targets(spec, 40)
    targets[:, 2:4] = torch.randint(-1, 18, (40, 2)) / 16
    check(make_heads(spec, size=(64, 64), device=device, grad=True), targets, spec)


def test_crowded_slots_give_the_same_bits_on_every_run(device):
    spec = small_spec()
    heads, targets = make_heads(spec, device=device, grad=True), make_targets(spec, 80)
    targets[:, 2:4] = 0.4 + 0.05 * targets[:, 2:4]
    torch.testing.assert_close(check(heads, targets, spec), check(heads, targets, spec), rtol=0, atol=0)
