"""The adapters against the real packages, run on the CPU. See tests/peers.py for how to install them."""

import contextlib
import copy

import pytest
import torch
import yaml

import yolo_cuda as yc
from tests import peers
from tests.cases import YOLOV5_HYP, make_heads, make_targets, pytorchyolo_model, small_spec, yolov5_model
from tests.rotated_cases import make_rotated_prediction
from yolo_cuda.compat import pytorchyolo, ultralytics, yolov5

HYPS = [
    {},
    {"fl_gamma": 1.5},
    {"cls_pw": 0.6, "obj_pw": 1.4, "label_smoothing": 0.1},
    {"anchor_t": 2.9, "fl_gamma": 2.0},
]
NMS_OPTIONS = [{}, {"multi_label": True, "conf_thres": 0.05}, {"agnostic": True}, {"classes": [0, 2]}, {"max_det": 9}]


def compare_losses(ours, theirs, heads, targets, device):
    moved = [head.detach().to(device).requires_grad_() for head in heads]
    (total, parts), (their_total, their_parts) = ours(moved, targets.to(device)), theirs(heads, targets)
    torch.testing.assert_close((total.cpu(), parts.cpu()), (their_total, their_parts), rtol=1e-4, atol=0)
    for grad, their_grad in zip(
        torch.autograd.grad(total, moved), torch.autograd.grad(their_total, heads), strict=True
    ):
        torch.testing.assert_close(grad.cpu(), their_grad, rtol=1e-4, atol=1e-6 * their_grad.abs().max())


def loss_case(seed):
    torch.manual_seed(seed)
    spec = small_spec((1, 3, 80)[seed % 3])
    targets = make_targets(spec, (0, 7, 40, 150)[seed % 4])
    targets[::3, 2:4] = (targets[::3, 2:4] * 12).round() / 12  # on cell edges, and on the image's
    return spec, make_heads(spec, size=(96, 192), layout="5d", grad=True), targets


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("hyp", HYPS, ids=str)
def test_yolov5_loss(device, hyp, seed):
    spec, heads, targets = loss_case(seed)
    theirs = peers.load("yolov5").ComputeLoss(yolov5_model(spec, **hyp))
    compare_losses(yolov5.ComputeLoss(yolov5_model(spec, device, **hyp)), theirs, heads, targets, device)


def test_yolov5_autobalance_and_attributes(device):
    spec, heads, targets = loss_case(2)
    ours = yolov5.ComputeLoss(yolov5_model(spec, device), autobalance=True)
    theirs = peers.load("yolov5").ComputeLoss(yolov5_model(spec), autobalance=True)
    for attributes in ({}, {"gr": 0.5}, {"sort_obj_iou": True}):
        for criterion in (ours, theirs):
            vars(criterion).update(attributes)
        compare_losses(ours, theirs, heads, targets, device)
        assert ours.balance == pytest.approx(theirs.balance, rel=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_pytorchyolo_loss(device, seed):
    spec, heads, targets = loss_case(seed)
    original = peers.load("pytorchyolo").compute_loss
    compare_losses(
        lambda *arguments: pytorchyolo.compute_loss(*arguments, pytorchyolo_model(spec, device)),
        lambda *arguments: original(*arguments, pytorchyolo_model(spec)),
        heads,
        targets,
        device,
    )


def test_training_a_real_yolov5_model(real_device):
    original = peers.load(
        "yolov5",
        ["utils/autoanchor.py", "models/common.py", "models/experimental.py", "models/yolo.py"],
        contextlib=contextlib,
        check_version=lambda *_: True,
        model_info=lambda *_: None,
    )
    config = yaml.safe_load((original.folder / "models/yolov5n.yaml").read_text(encoding="utf-8"))
    model = original.DetectionModel(config, nc=4).to(real_device, torch.float64)
    model.hyp, model.model[-1].anchors = YOLOV5_HYP, model.model[-1].anchors.float()
    images = torch.rand(2, 3, 96, 96, device=real_device, dtype=torch.float64)
    targets = make_targets(small_spec(4), 10)

    def losses(make_criterion, device):
        trained = copy.deepcopy(model).to(device)
        criterion, optimizer = make_criterion(trained), torch.optim.SGD(trained.parameters(), 0.01, momentum=0.9)
        for _ in range(6):
            loss, _ = criterion([head.float() for head in trained(images.to(device))], targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()

    ours = list(losses(yolov5.ComputeLoss, real_device))
    assert ours == pytest.approx(list(losses(original.ComputeLoss, "cpu")), rel=1e-4)
    assert ours[-1] < ours[0]


def nms_case(seed, extras=0):
    """Corners are multiples of 1/8, which the originals' class offsets do not round."""
    torch.manual_seed(seed)
    spec = small_spec(5)
    rows = yc.reference.decode(make_heads(spec), spec)
    rows[..., :4] = (rows[..., :4] * 4).round() / 4
    return torch.cat((rows, torch.randn(2, rows.shape[1], extras)), dim=2)


def assert_same(ours, theirs):
    assert sum(map(len, theirs)) > 0
    torch.testing.assert_close([rows.cpu() for rows in ours], theirs, rtol=0, atol=0)


@pytest.mark.parametrize("extras", [0, 4])
@pytest.mark.parametrize("options", NMS_OPTIONS, ids=str)
def test_nms(device, options, extras):
    rows = nms_case(len(str(options)), extras)
    theirs = peers.load("yolov5").non_max_suppression(rows.clone(), nm=extras, **options)
    assert_same(yc.non_max_suppression(rows.to(device), nm=extras, **options), theirs)

    planar = torch.cat((rows[..., :4], rows[..., 5:]), dim=2).transpose(1, 2).contiguous()
    theirs = peers.load("ultralytics").non_max_suppression(planar.clone(), nc=5, return_idxs=True, **options)
    ours = ultralytics.non_max_suppression(planar.to(device), nc=5, return_idxs=True, **options)
    assert_same(ours[0], theirs[0])
    assert_same(ours[1], theirs[1])


def test_other_nms_forms(device):
    rows, labels = nms_case(0), [torch.tensor([[1.0, 20, 30, 10, 8]]), torch.zeros(0, 5)]
    theirs = peers.load("yolov5").non_max_suppression(rows.clone(), labels=labels)
    assert_same(yc.non_max_suppression(rows.to(device), labels=[known.to(device) for known in labels]), theirs)
    theirs = peers.load("pytorchyolo").non_max_suppression(rows.clone(), classes=[1, 2])
    assert_same(pytorchyolo.non_max_suppression(rows.to(device), classes=[1, 2]), theirs)
    rows[..., 5] = (rows[..., 5] * 3).floor()
    options = {"end2end": True, "classes": [0, 2], "max_det": 50}
    theirs = peers.load("ultralytics").non_max_suppression(rows.clone(), **options)
    assert_same(ultralytics.non_max_suppression(rows.to(device), **options), theirs)


@pytest.fixture(scope="module")
def original_nms():
    return peers.load("ultralytics").non_max_suppression


@pytest.mark.parametrize("options", NMS_OPTIONS, ids=str)
def test_rotated_nms(device, original_nms, options):
    prediction, options = make_rotated_prediction(2, 400, 5), options | {"nc": 5, "rotated": True, "return_idxs": True}
    theirs = original_nms(prediction, **options)
    ours = ultralytics.non_max_suppression(prediction.to(device), **options)
    assert_same(ours[0], theirs[0])
    assert_same(ours[1], theirs[1])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ultralytics_nms_in_half_precision(device, original_nms, dtype):
    """The original rounds corners and the threshold, which some scores then equal."""
    spec = small_spec(20)
    prediction = yc.reference.decode(make_heads(spec), spec).mT.contiguous().to(dtype)
    prediction[:, 4:] /= 2
    prediction[:, 4:, ::5] = 0.3
    options = {"conf_thres": 0.3, "agnostic": True, "max_det": 400}
    theirs = original_nms(prediction.clone(), **options)
    assert_same(ultralytics.non_max_suppression(prediction.to(device), **options), theirs)


@pytest.mark.parametrize("rotated", [False, True])
def test_gradients_through_nms(real_device, original_nms, rotated):
    rows = nms_case(1, extras=1).mT.requires_grad_()
    ours = ultralytics.non_max_suppression(rows.to(real_device), nc=6, rotated=rotated)
    theirs = original_nms(rows, nc=6, rotated=rotated)
    assert_same(ours, theirs)
    upstream = torch.randn_like(torch.cat(theirs))
    grads = [torch.autograd.grad(torch.cat(found).cpu(), rows, upstream) for found in (ours, theirs)]
    torch.testing.assert_close(*grads)


@pytest.mark.parametrize("release", peers.RELEASES[:-1])
def test_nms_of_older_ultralytics(release):
    """With the arguments of their validators. They add `labels` to upright boxes only."""
    original = peers.load("ultralytics", release=release).non_max_suppression
    prediction = make_rotated_prediction(2, 200, 5)
    prediction[:, 2:4] = prediction[:, 2:4].round()
    options = {"labels": [torch.tensor([[1.0, 20, 30, 10, 8]]), torch.zeros(0, 5)], "nc": 5, "multi_label": True}
    for rotated in (False, True):
        ours = ultralytics.non_max_suppression(prediction, 0.001, 0.7, rotated=rotated, **options)
        assert_same(ours, original(prediction.clone(), 0.001, 0.7, rotated=rotated, **options))
