import itertools

import pytest
import torch

import yolo_cuda as yc
from tests.cases import (
    DTYPES,
    GOLDEN,
    LAYOUTS,
    as_float64,
    assert_grads_close,
    load_golden,
    make_heads,
    make_targets,
    small_spec,
)
from yolo_cuda.common.loss_options import BOX_LOSSES
from yolo_cuda.ops import loss as loss_ops

UPSTREAM = (0.7, 0.2, -0.4, 0.6)
OPTIONS = [
    {"ignore_thresh": 0.2},
    {"ignore_thresh": 0.3, "ignore_scope": "image"},
    {"anchor_thresh": 0.0},
    {"anchor_thresh": 0.3, "ignore_thresh": 0.2},
    {"focal_gamma": 0.0},
    {"focal_gamma": 0.5, "focal_alpha": 0.25},
    {"focal_gamma": 3.5},
    {"label_smoothing": 0.1},
    {"box_weight": 0.5, "obj_weight": 2.0, "cls_weight": 0.0},
    *({"box_loss": kind} for kind in BOX_LOSSES),
]


def run(criterion, heads, targets):
    loss = criterion(heads, targets)
    return torch.stack(loss).detach(), torch.autograd.grad(loss, heads, [loss.total.new_tensor(u) for u in UPSTREAM])


def check_loss(heads, targets, spec, **options):
    loss, grads = run(yc.YoloLoss(spec, **options), heads, targets.to(heads[0].device))
    exact, exact_grads = run(yc.reference.YoloLoss(spec, **options), as_float64(heads), targets.cpu())
    wide = heads[0].dtype == torch.float64
    assert loss.dtype == (torch.float64 if wide else torch.float32)
    torch.testing.assert_close(loss.cpu().double(), exact, rtol=1e-11 if wide else 1e-5, atol=0)
    assert_grads_close(grads, exact_grads)
    return loss, grads


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts_and_dtypes(device, dtype, layout):
    spec = small_spec()
    heads = make_heads(spec, device=device, dtype=dtype, layout=layout, grad=True)
    for head, grad in zip(heads, check_loss(heads, make_targets(spec, 30), spec)[1], strict=True):
        assert grad.dtype == dtype
        assert layout == "sliced" or grad.stride() == head.stride()


@pytest.mark.parametrize("variant", [{}, {"scale_xy": 2.0, "wh": "square"}], ids=["v3", "v5"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_options(device, options, variant):
    spec = small_spec(**variant)
    check_loss(make_heads(spec, device=device, grad=True), make_targets(spec, 40), spec, **options)


@pytest.mark.parametrize("implementation", ["kernel", "reference"])
@pytest.mark.parametrize("name", GOLDEN)
def test_golden(device, name, implementation):
    spec, heads, data = load_golden(name, device)
    loss = (yc if implementation == "kernel" else yc.reference).YoloLoss(spec)(heads, data["targets"].to(device))
    torch.testing.assert_close(torch.stack(loss[1:]).cpu().double(), data["loss"], rtol=1e-5, atol=0)
    for index, grad in enumerate(torch.autograd.grad(loss.total, heads)):
        torch.testing.assert_close(grad.cpu().double(), data[f"grad{index}"].double(), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("box_loss", ["giou", "iou", "diou", "mse"])
def test_gradcheck(device, box_loss):
    spec = yc.HeadSpec([[(6, 9), (12, 5)]], [8], 2)
    heads = make_heads(spec, batch=1, size=(8, 16), device=device, dtype=torch.float64, grad=True)
    targets = torch.tensor([[0, 1, 0.3, 0.4, 0.4, 0.9], [0, 0, 0.8, 0.6, 0.7, 0.5]], device=device)
    criterion = yc.YoloLoss(spec, box_loss=box_loss)
    assert torch.autograd.gradcheck(lambda *heads: tuple(criterion(heads, targets)), heads)


@pytest.mark.parametrize(("count", "batch"), [(0, 2), (1, 2), (255, 1), (256, 1), (257, 1), (2000, 1), (700, 5)])
@pytest.mark.parametrize("anchor_thresh", [1.0, 0.3])
def test_box_counts(device, count, batch, anchor_thresh):
    spec = small_spec()
    heads = make_heads(spec, batch, device=device, grad=True)
    check_loss(heads, make_targets(spec, count, batch), spec, anchor_thresh=anchor_thresh)


@pytest.mark.parametrize("layout", ["nchw", "5d"])
@pytest.mark.parametrize(
    ("classes", "width"),
    [(1, 1), (1, 1023), (1, 1024), (1, 1025), (3, 1024), (31, 257), (32, 256), (33, 255), (1203, 9)],
)
def test_sizes_around_tile_edges(device, classes, width, layout):
    spec = yc.HeadSpec([[(width / 4, 0.3)]], [1], classes)
    heads = make_heads(spec, size=(1, width), device=device, layout=layout, grad=True)
    check_loss(heads, make_targets(spec, 9), spec)


@pytest.mark.parametrize(("batch", "size"), [(1, (367, 359)), (520, (20, 39))])
def test_enough_anchors_for_several_to_a_thread(gpu, batch, size):
    spec = yc.HeadSpec([[(size[1] / 4, size[0] / 4)]], [1], 1)
    check_loss(make_heads(spec, batch, size, gpu, grad=True), make_targets(spec, 5, batch), spec, ignore_thresh=0.2)


@pytest.mark.parametrize("scale_xy", [1.0, 3.0])
@pytest.mark.parametrize("ignore_thresh", [0.0, 0.05, 0.3, 0.5])
def test_ignore_mask_reaches_across_tiles(ignore_thresh, scale_xy):
    spec = yc.HeadSpec([[(40, 12), (60, 40)]], [1], 1, scale_xy)
    heads, targets = make_heads(spec, 1, (96, 128), grad=True, scale=2.0), make_targets(spec, 6, 1)
    check_loss(heads, targets, spec, ignore_thresh=ignore_thresh)


@pytest.mark.parametrize("anchor_thresh", [1.0, 0.7])
def test_five_heads_with_many_and_unequal_anchors(device, anchor_thresh):
    anchors = [(torch.rand(count, 2) * 40 + 1).tolist() for count in (1, 2, 17, 150, 4)]
    spec = yc.HeadSpec(anchors, (4, 8, 16, 32, 64), 2)
    heads = make_heads(spec, size=(64, 64), device=device, grad=True)
    check_loss(heads, make_targets(spec, 60), spec, anchor_thresh=anchor_thresh)


def test_centres_on_cell_edges_and_outside(device):
    spec = yc.HeadSpec.yolov3(2)
    pixels = torch.arange(-16.0, 440, 8)
    boxes = [
        torch.stack((pixels - s, pixels.flip(0) - s, pixels + s, pixels.flip(0) + s, pixels * 0), 1) for s in (6, 60)
    ]
    check_loss(make_heads(spec, size=(416, 416), device=device, grad=True), yc.targets_from_boxes(boxes, 416), spec)


def test_worked_example_owns_one_anchor(device):
    spec = yc.HeadSpec.yolov3(1)
    heads = make_heads(spec, 1, (416, 416), device, layout="5d", grad=True)
    _, grads = check_loss(heads, yc.targets_from_boxes([[[241, 193, 275, 249, 0]]], 416), spec)
    assert [grad[..., 5].nonzero().tolist() for grad in grads] == [[], [[0, 0, 13, 16]], []]


def test_worked_example_also_owns_the_similar_anchors(device):
    spec = yc.HeadSpec.yolov3(1)
    heads = make_heads(spec, 1, (416, 416), device, layout="5d", grad=True)
    _, grads = check_loss(heads, yc.targets_from_boxes([[[241, 193, 275, 249, 0]]], 416), spec, anchor_thresh=0.3)
    owned = [grad[..., 5].nonzero().tolist() for grad in grads]
    assert owned == [[], [[0, 0, 13, 16], [0, 1, 13, 16]], [[0, 2, 27, 32]]]


@pytest.mark.parametrize(("anchor_thresh", "classes"), [(0.2, [[0], [1, 2], [1, 2]]), (0.25, [[0], [1, 2], []])])
def test_a_best_anchor_is_not_lost_to_a_later_row(device, anchor_thresh, classes):
    """The last anchor has an IoU of 0.25 with both boxes."""
    spec = yc.HeadSpec([[(8, 4), (4, 8), (8, 16)]], [16], 3)
    rows = [[0, 0, 0.5, 0.5, 0.5, 0.25], *[[0, label, 0.5, 0.5, 0.25, 0.5] for label in (1, 2)]]
    heads = [torch.zeros(1, 3, 1, 1, 8, device=device, requires_grad=True)]
    _, (grad,) = check_loss(heads, torch.tensor(rows), spec, anchor_thresh=anchor_thresh)
    assert [(anchor[5:] < 0).nonzero().flatten().tolist() for anchor in grad.view(3, 8)] == classes


def test_last_row_owns_and_equal_rows_add_classes(device):
    spec = yc.HeadSpec([[(8, 8)]], [16], 4)
    rows = [[0, 0, 0.5, 0.5, 0.4, 0.4], [0, 1, 0.4, 0.5, 0.5, 0.5], *[[0, c, 0.5, 0.5, 0.4, 0.4] for c in (2, 2)]]
    heads = [torch.zeros(1, 9, 1, 1, device=device, requires_grad=True)]
    _, (grad,) = check_loss(heads, torch.tensor(rows), spec)
    assert (grad.flatten()[5:] < 0).tolist() == [True, False, True, False]


def test_ties_go_to_the_smaller_anchor_and_the_finer_head(device):
    spec = yc.HeadSpec([[(16, 16), (4, 4)], [(16, 16), (4, 4)]], (32, 16), 1)
    heads = make_heads(spec, 1, (32, 32), device, layout="5d", grad=True)
    _, grads = check_loss(heads, torch.tensor([[0, 0, 0.2, 0.2, 0.25, 0.25]]), spec)
    assert [grad[..., 5].nonzero().tolist() for grad in grads] == [[], [[0, 1, 0, 0]]]


@pytest.mark.parametrize("box_loss", BOX_LOSSES)
def test_perfect_prediction(device, box_loss):
    spec = yc.HeadSpec([[(8, 4)]], [16], 1)
    heads = [torch.zeros(1, 6, 1, 1, device=device, requires_grad=True)]
    loss, _ = check_loss(heads, torch.tensor([[0, 0, 0.5, 0.5, 0.5, 0.25]]), spec, box_loss=box_loss)
    assert loss[1] == 0


def test_padding_and_empty_boxes_change_nothing(device):
    spec = small_spec()
    heads, targets = make_heads(spec, device=device, grad=True), make_targets(spec, 10)
    filler = torch.tensor([[-1, 99, torch.nan, 5, -5, 0], [0, 0, 0.5, 0.5, 0, 0.2], [1, 0, 0.5, 0.5, 0.2, 0]])
    padded = check_loss(heads, torch.cat((filler, targets, filler)), spec)
    torch.testing.assert_close(padded, check_loss(heads, targets, spec))


def test_empty_batch(device):
    spec = small_spec()
    loss, _ = check_loss(make_heads(spec, 0, device=device, grad=True), torch.zeros(0, 6), spec)
    assert loss.tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize("wh", ["exp", "square"])
@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_extreme_logits_stay_finite(device, options, wh):
    spec = yc.HeadSpec([[(373, 326)]], [32], 1, wh=wh)
    corners = torch.tensor(list(itertools.product([-65504.0, 65504.0], repeat=6)))
    head = torch.cat((corners, corners / 4000)).view(1, 1, 1, 128, 6).to(device).requires_grad_()
    targets = torch.tensor([[0, 0, (cell + 0.5) / 128, 0.5, 1e-3, 0.3] for cell in range(1, 128)], device=device)
    for criterion in (yc.YoloLoss(spec, **options), yc.reference.YoloLoss(spec, **options)):
        loss, (grad,) = run(criterion, [head], targets)
        assert loss.isfinite().all()
        assert grad.isfinite().all()


@pytest.mark.parametrize("box_loss", ["giou", "ciou", "mse"])
@pytest.mark.parametrize(("cell", "channel"), [*((0, channel) for channel in range(7)), (1, 4), (7, 4)])
def test_nan_shows_in_loss_and_gradient(device, cell, channel, box_loss):
    """Cell 0 is owned, 1 ignored and 7 background."""
    spec = yc.HeadSpec([[(16, 4)]], [4], 2)
    head = torch.zeros(1, 1, 1, 8, 7, device=device)
    head[0, 0, 0, cell, channel] = torch.nan
    targets = torch.tensor([[0, 0, 0.1, 0.5, 0.5, 1.0]], device=device)
    loss, (grad,) = run(yc.YoloLoss(spec, box_loss=box_loss), [head.requires_grad_()], targets)
    assert loss[0].isnan()
    assert grad[0, 0, 0, cell, channel].isnan()


@pytest.mark.parametrize("gamma", [0.0, 2.0])
@pytest.mark.parametrize("logit", [torch.inf, -torch.inf])
@pytest.mark.parametrize("cell", [0, 1, 7])
def test_overflowed_objectness_shows_in_the_gradient(device, cell, logit, gamma):
    spec = yc.HeadSpec([[(16, 4)]], [4], 2)
    head = torch.zeros(1, 1, 1, 8, 7, device=device)
    head[0, 0, 0, cell, 4] = logit
    targets = torch.tensor([[0, 0, 0.1, 0.5, 0.5, 1.0]], device=device)
    loss, (grad,) = run(yc.YoloLoss(spec, focal_gamma=gamma), [head.requires_grad_()], targets)
    assert not loss[0].isfinite()
    assert not grad[0, 0, 0, cell, 4].isfinite()


def test_nan_in_unused_channels_is_harmless(device):
    spec = yc.HeadSpec([[(16, 4)]], [4], 2)
    head = torch.zeros(1, 1, 1, 8, 7, device=device)
    head[0, 0, 0, 1, 0] = head[0, 0, 0, 2, 3] = head[0, 0, 0, 3, 6] = torch.nan
    check_loss([head.requires_grad_()], torch.tensor([[0, 0, 0.1, 0.5, 0.5, 1.0]]), spec)


def test_loss_scaling_prevents_underflow(device):
    spec = small_spec()
    heads = [(head - 8).half().requires_grad_() for head in make_heads(spec, device=device, scale=0.1)]
    exact_heads, targets = as_float64(heads), torch.zeros(0, 6)
    grads = torch.autograd.grad(yc.YoloLoss(spec)(heads, targets).total * 2**24, heads)
    exact = torch.autograd.grad(yc.reference.YoloLoss(spec)(exact_heads, targets).total * 2**24, exact_heads)
    assert_grads_close(grads, exact)
    assert (grads[0][:, 4] > 1e-4).all()


def test_same_bits_on_every_run(device):
    spec = small_spec()
    heads, targets = make_heads(spec, device=device, grad=True), make_targets(spec, 600, device=device)
    first = run(yc.YoloLoss(spec), heads, targets)
    for _ in range(3):
        torch.testing.assert_close(run(yc.YoloLoss(spec), heads, targets), first, rtol=0, atol=0)


BAD_ROWS = [
    ([2, 0, 0.5, 0.5, 0.1, 0.1], "image index"),
    ([-2, 0, 0.5, 0.5, 0.1, 0.1], "image index"),
    ([0.5, 0, 0.5, 0.5, 0.1, 0.1], "image index"),
    ([1e30, 0, 0.5, 0.5, 0.1, 0.1], "image index"),
    ([0, 3, 0.5, 0.5, 0.1, 0.1], "class"),
    ([0, -1, 0.5, 0.5, 0.1, 0.1], "class"),
    ([0, 1.5, 0.5, 0.5, 0.1, 0.1], "class"),
    ([torch.nan, 0, 0.5, 0.5, 0.1, 0.1], "NaN"),
    ([0, 0, 0.5, torch.nan, 0.1, 0.1], "NaN"),
    ([0, 0, 0.5, 0.5, -0.1, 0.1], "negative"),
    ([0, 0, 30, 40, 10, 10], "pixels"),
    ([0, 0, 0.5, 0.5, 0.1, torch.inf], "pixels"),
]


@pytest.mark.parametrize(("row", "cause"), BAD_ROWS)
def test_bad_rows(device, monkeypatch, row, cause):
    spec = small_spec()
    heads, good = make_heads(spec, device=device, grad=True), make_targets(spec, 6)
    targets = torch.cat((good[:4], torch.tensor([row]), good[4:]))
    for criterion in (yc.YoloLoss(spec), yc.reference.YoloLoss(spec)):
        with pytest.raises(ValueError, match=f"row 4 .*{cause}"):
            criterion(heads, targets)
    with pytest.raises(ValueError, match=f"row 4 .*{cause}"):
        yc.check_targets(targets.to(device), spec, 2)

    # What targets on a GPU get, where nobody can look at them first.
    monkeypatch.setattr(loss_ops, "_send_targets", lambda targets, *_: targets)
    loss, grads = run(yc.YoloLoss(spec), heads, targets.to(device))
    assert loss.isnan().all()
    torch.testing.assert_close(grads, run(yc.YoloLoss(spec), heads, good.to(device))[1], rtol=0, atol=0)
