import math

import pytest
import torch

import yolo_cuda as yc
from tests.cases import DTYPES
from tests.rotated_cases import make_rotated_boxes
from yolo_cuda.ops.suppression import nms_rotated
from yolo_cuda.reference import suppression as reference


def check(boxes, scores, device, threshold=0.45, idxs=None):
    keep = nms_rotated(boxes.to(device), scores.to(device), threshold, None if idxs is None else idxs.to(device))
    assert keep.dtype == torch.int64
    assert keep.tolist() == reference.nms_rotated(boxes, scores, threshold, idxs).tolist()
    return keep.tolist()


@pytest.mark.parametrize("count", [0, 1, 33, 257, 1024, 1025, 2050])
def test_sizes_around_tile_edges(device, count):
    check(*make_rotated_boxes(count), device)


@pytest.mark.parametrize("count", [400, 1100])
@pytest.mark.parametrize(("arrangement", "threshold"), [("scattered", 0.02), ("clustered", 0.8), ("alike", 1.0)])
def test_arrangements_thresholds_and_classes(device, arrangement, threshold, count):
    check(*make_rotated_boxes(count, arrangement), device, threshold, torch.randint(2, (count,)) << 40)


@pytest.mark.parametrize("count", [100, 1100])
def test_a_dropped_box_still_suppresses(device, count):
    """Each box overlaps only the next, so greedy NMS would keep every other one."""
    boxes = torch.tensor([0.0, 0, 10, 10, 0]).repeat(count, 1)
    boxes[:, 0] = torch.arange(count) * 4.0
    assert check(boxes, -boxes[:, 0], device) == [0]


def test_known_overlaps(device):
    """Two 4:1 boxes that cross at a right angle have a Bhattacharyya coefficient of 8/17."""
    boxes = torch.tensor([[9.0, 9, 40, 10, 0.3], [9, 9, 40, 10, 0.3 + math.pi / 2], [9, 9, 10, 40, 0.3 - math.pi / 2]])
    scores, crossing = torch.tensor([0.9, 0.8, 0.7]), 1 - math.sqrt(1 - 8 / 17)
    assert check(boxes, scores, device, crossing + 1e-4) == [0, 1]
    assert check(boxes, scores, device, crossing - 1e-4) == [0]


@pytest.mark.parametrize("count", [600, 1100])
def test_odd_boxes_which_no_bounds_describe(device, count):
    """ε makes tiny boxes clash from far apart."""
    boxes, scores = make_rotated_boxes(count, "scattered")
    boxes[0::13, :4] /= 2000
    boxes[1::13, 3] = 0
    boxes[2::13, 2] *= -30
    boxes[3::13, :2] += 1e8
    boxes[4::13, 2:4] = 0
    for first, value in enumerate((torch.nan, torch.inf), start=5):
        rows = torch.arange(first, count, 13)
        boxes[rows, torch.randint(5, rows.shape)] = value
    assert count / 2 < len(check(boxes, scores, device)) < count - count / 13


@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_strides_and_tied_scores(device, dtype):
    boxes, scores = make_rotated_boxes(300)
    check(boxes.to(dtype).T.contiguous().T, scores.round(decimals=1).to(dtype), device)


def test_many_boxes(real_device):
    """A matrix of all pairs would take 160 GB. Of each pair on the lattice, the better survives."""
    sites = torch.cartesian_prod(torch.arange(400.0), torch.arange(250.0)) * 30
    boxes = torch.cat((torch.cat((sites, sites + 1)), torch.tensor([12, 8, 1.0]).expand(200_000, 3)), dim=1)
    scores = torch.randperm(200_000).float()
    keep = nms_rotated(boxes.to(real_device), scores.to(real_device), 0.5)
    assert torch.equal(scores[keep.cpu()], scores.view(2, -1).amax(0).sort(descending=True).values)


@pytest.mark.parametrize("function", [nms_rotated, reference.nms_rotated], ids=["kernels", "reference"])
def test_refusals(function):
    boxes, scores = make_rotated_boxes(3)
    with pytest.raises(ValueError, match=r"expected \[N, 5\]: cx, cy, w, h, angle"):
        function(boxes[:, :4], scores, 0.5)
    with pytest.raises(yc.InputError, match="iou_threshold must be from 0 to 1"):
        function(boxes, scores, 1.5)
