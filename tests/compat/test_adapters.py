"""The adapters against the reference. test_peers.py compares them with the real packages."""

import pytest
import torch

import yolo_cuda as yc
from tests.cases import DTYPES, make_heads, make_targets, pytorchyolo_model, small_spec, yolov5_model
from tests.rotated_cases import make_rotated_prediction
from yolo_cuda.common.loss_options import RatioRecipe
from yolo_cuda.compat import pytorchyolo, ultralytics, yolov5
from yolo_cuda.reference.suppression import nms_rotated, select

SPEC = small_spec(4)


def make_rows(device, dtype=torch.float32):
    return yc.reference.decode(make_heads(SPEC), SPEC).to(device, dtype)


def expected(rows, conf_thres=0.25, classes=None, agnostic=False, multi_label=False, max_det=300):
    rows = rows.cpu().to(torch.promote_types(rows.dtype, torch.float32))
    return select(rows, conf_thres, 0.45, max_det, multi_label, agnostic, classes)


def assert_same(actual, wanted):
    torch.testing.assert_close([rows.cpu() for rows in actual], wanted, rtol=0, atol=0)


def without_objectness(rows):
    """The same candidates in the layout of YOLOv8."""
    return torch.cat((rows[..., :4], rows[..., 5:] * rows[..., 4:5]), dim=2).transpose(1, 2).contiguous()


@pytest.mark.parametrize(
    "options",
    [{}, {"conf_thres": 1.0}, {"classes": [1, 3, 9]}, {"agnostic": True}, {"multi_label": True}, {"max_det": 7}],
    ids=str,
)
def test_nms_options(device, options):
    rows = make_rows(device)
    untouched, wanted = rows.clone(), expected(rows, **options)
    assert_same(yc.non_max_suppression((rows, "raw heads"), **options), wanted.to_list())
    assert torch.equal(rows, untouched)
    found, indices = ultralytics.non_max_suppression(without_objectness(rows), **options, return_idxs=True)
    assert_same(found, wanted.to_list())
    assert_same(indices, [row[row >= 0] for row in wanted.indices])


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_mask_coefficients(device, dtype):
    rows = make_rows(device, dtype)
    masks, wanted = torch.randn(2, rows.shape[1], 3).to(rows), expected(rows)
    found = yc.non_max_suppression(torch.cat((rows, masks), dim=2), nm=3)
    assert_same([image[:, :6] for image in found], wanted.to_list())
    for image, count in enumerate(wanted.counts):
        scaled = masks[image].to(found[image]) * rows[image, :, 4:5].to(found[image])
        assert torch.equal(found[image][:, 6:], scaled[wanted.indices[image, :count]])


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(("classes", "dtype"), [(1, torch.float32), (35, torch.float32), (70, torch.float64)])
def test_class_counts_without_objectness(device, classes, dtype, multi_label):
    spec = small_spec(classes)
    rows = yc.reference.decode(make_heads(spec, 1, (32, 32)), spec).to(device, dtype)
    wanted = expected(rows, 0.4, multi_label=multi_label).to_list()
    for prediction in (without_objectness(rows), without_objectness(rows).mT.contiguous().mT):
        assert_same(ultralytics.non_max_suppression(prediction, 0.4, multi_label=multi_label), wanted)


@pytest.mark.parametrize(("max_nms", "max_det"), [(30000, 2000), (1100, 2000), (30000, 20)])
def test_rotated_rows(device, max_nms, max_det):
    prediction = make_rotated_prediction(1, 500, 3)
    options = {"nc": 3, "multi_label": True, "max_nms": max_nms, "max_det": max_det, "return_idxs": True}
    found, indices = ultralytics.non_max_suppression(prediction.to(device), 0.0, 0.6, rotated=True, **options)
    rows = prediction[0].T
    scores, order = rows[:, 4:7].flatten().sort(descending=True)
    row, label = order[:max_nms] // 3, order[:max_nms] % 3
    wanted = torch.cat((rows[row, :4], scores[:max_nms, None], label[:, None], rows[row, 7:]), dim=1)[
        scores[:max_nms] > 0
    ]
    keep = nms_rotated(wanted[:, [0, 1, 2, 3, 6]], wanted[:, 4], 0.6, wanted[:, 5])[:max_det]
    assert_same(found, [wanted[keep]])
    assert_same(indices, [row[keep]])


def test_gradients_reach_the_rows_of_detections(device):
    rows = torch.tensor([[[torch.nan] * 8, [10, 20, 4, 6, 0.5, 0.1, 0.8, 3], [10, 20, 4, 6, 0.5, 0.1, 0.6, 3]]])
    rows = rows.to(device).requires_grad_()
    (found,) = yc.non_max_suppression(rows, nm=1)
    assert torch.equal(found, yc.non_max_suppression(rows.detach(), nm=1)[0])
    (found * torch.arange(1.0, 8, device=device)).sum().backward()
    wanted = [[0.0] * 8, [1 + 3, 2 + 4, (3 - 1) / 2, (4 - 2) / 2, 5 * 0.8 + 7 * 3, 0, 5 * 0.5, 7 * 0.5], [0] * 8]
    torch.testing.assert_close(rows.grad[0].cpu(), torch.tensor(wanted))


def test_known_labels_come_first(device):
    labels = [torch.zeros(0, 5, device=device), torch.tensor([[2.0, 20, 30, 10, 8]], device=device)]
    rows = make_rows(device)
    found = yc.non_max_suppression(rows, labels=labels)
    assert_same(found[:1], expected(rows).to_list()[:1])
    assert found[1][0].tolist() == [15, 26, 25, 34, 1, 2]
    assert_same(
        ultralytics.non_max_suppression(without_objectness(rows), labels=labels), [each.cpu() for each in found]
    )


@pytest.mark.parametrize("cap", [0, 5, 1030])
def test_the_cap_on_candidates(device, cap):
    columns = torch.arange(1500.0)
    prediction = torch.stack((columns * 10, columns * 0, columns * 0 + 5, columns * 0 + 5, 0.9 - columns / 3000))[None]
    _, (indices,) = ultralytics.non_max_suppression(prediction.to(device), max_det=2000, max_nms=cap, return_idxs=True)
    assert indices.tolist() == list(range(cap))


def test_no_rows_and_nan_rows(device):
    assert [rows.shape for rows in yc.non_max_suppression(torch.zeros(2, 0, 9, device=device), nm=1)] == [(0, 7)] * 2
    rows = make_rows(device)
    rows[torch.rand(rows.shape) < 0.03] = torch.nan
    assert_same(yc.non_max_suppression(rows), expected(rows).to_list())
    assert_same(ultralytics.non_max_suppression(without_objectness(rows)), expected(rows).to_list())


def test_end_to_end_rows_are_only_filtered(real_device):
    rows = torch.tensor(
        [[[0, 0, 9, 9, score, label] for score, label in ((0.3, 1), (0.1, 1), (0.9, 0), (0.8, 1), (0.7, 1))]]
    )
    found, indices = ultralytics.non_max_suppression(rows.to(real_device), classes=[1], max_det=2, return_idxs=True)
    assert indices[0].tolist() == [0, 3]
    assert_same(found, [rows[0, [0, 3]]])


def test_refusals():
    with pytest.raises(ValueError, match="no channel for an angle"):
        ultralytics.non_max_suppression(torch.zeros(1, 8, 20), rotated=True)
    with pytest.raises(ValueError, match=r"prediction has shape \[20, 85\]"):
        yc.non_max_suppression(torch.zeros(20, 85))
    with pytest.raises(ValueError, match="cannot hold a box and 9 classes"):
        ultralytics.non_max_suppression(torch.zeros(1, 8, 20), nc=9)
    with pytest.raises(ValueError, match="nm"):
        yc.non_max_suppression(torch.zeros(1, 20, 8), nm=-1)


def test_pytorchyolo(device):
    rows = make_rows(device)
    torch.testing.assert_close(pytorchyolo.non_max_suppression(rows), expected(rows, multi_label=True).to_list())
    heads, targets = make_heads(SPEC, device=device, layout="5d"), make_targets(SPEC, 9, device=device)
    anchors = yolov5_model(SPEC, device).model[0].anchors
    total, report = yc.reference.ratio_loss(heads, targets, anchors, 4, pytorchyolo.RECIPE)
    torch.testing.assert_close(
        pytorchyolo.compute_loss(heads, targets, pytorchyolo_model(SPEC, device)), (total, report[:4].cpu())
    )


def test_yolov5_reads_the_model_at_each_call(device):
    model = yolov5_model(SPEC, device, fl_gamma=1.5, cls_pw=0.7, obj_pw=1.3, label_smoothing=0.1)
    criterion, anchors = yolov5.ComputeLoss(model), model.model[0].anchors
    anchors *= 1.5
    model.hyp["box"] = 0.2
    recipe = RatioRecipe(2.0, "square", True, 4.0, 1e-7, (4.0, 1.0, 0.4), 0.2, 1.0, 0.5, 2.0, 1.5, 1.3, 0.7, 0.95, 0.05)
    heads, targets = make_heads(SPEC, device=device, layout="5d"), make_targets(SPEC, 9, device=device)
    total, report = yc.reference.ratio_loss(heads, targets, anchors, 4, recipe)
    torch.testing.assert_close(criterion(heads, targets), (total, report[:3]))


def test_rows_with_gradient_can_be_changed_in_place():
    """As callers do, to scale boxes back to the photo. pytorchyolo's original detaches its rows."""
    rows = make_rows("cpu").requires_grad_()
    found = yc.non_max_suppression(rows)[1]
    found[:, :4] *= 2
    found[:, 0].sum().backward()
    assert rows.grad[..., 0].sum() == 2 * len(found)
    assert not pytorchyolo.non_max_suppression(rows)[0].requires_grad
