import pytest
import torch

import yolo_cuda as yc
from tests.cases import DTYPES, make_boxes

torchvision = pytest.importorskip("torchvision")


def check_nms(boxes, scores, device, threshold=0.5):
    keep = yc.nms(boxes.to(device), scores.to(device), threshold)
    assert keep.dtype == torch.int64
    assert keep.tolist() == torchvision.ops.nms(boxes, scores, threshold).tolist()
    return keep


@pytest.mark.parametrize("count", [0, 1, 2, 31, 32, 33, 64, 65, 255, 257, 1023, 1024, 1025, 2049, 4096, 4097, 9001])
def test_sizes_around_tile_edges(device, count):
    check_nms(*make_boxes(count), device)


@pytest.mark.parametrize("count", [700, 4500])
@pytest.mark.parametrize("arrangement", ["scattered", "alike"])
def test_arrangements(device, arrangement, count):
    check_nms(*make_boxes(count, arrangement), device, 0.125)


@pytest.mark.parametrize("count", [600, 1500])
@pytest.mark.parametrize("threshold", [-0.5, 0.0, 0.25, 0.875, 1.0])
def test_thresholds(device, threshold, count):
    check_nms(*make_boxes(count), device, threshold)


@pytest.mark.parametrize("count", [1000, 4200])
def test_chain_in_which_each_box_overlaps_only_the_next(device, count):
    left = torch.arange(count) * 6.0
    boxes = torch.stack((left, left * 0, left + 10, left * 0 + 10), dim=1)
    assert check_nms(boxes, -left, device, 0.125).tolist() == list(range(0, count, 2))


@pytest.mark.parametrize("count", [300, 1300])
def test_ties_and_odd_scores(device, count):
    boxes, _ = make_boxes(count)
    check_nms(boxes, torch.ones(count), device)
    odd = torch.tensor([0.0, -0.0, 1e-42, -1, 1, torch.inf, -torch.inf, torch.nan, -torch.nan])
    check_nms(boxes, odd[torch.randint(len(odd), (count,))], device)


@pytest.mark.parametrize("count", [400, 3000])
def test_empty_inverted_huge_and_non_finite_boxes(device, count):
    boxes, scores = make_boxes(count, "scattered")
    boxes[0::11, 2:] = boxes[0::11, :2]
    boxes[1::11] = boxes[1::11, [2, 3, 0, 1]]
    boxes[2::11, 2:] += 900
    for first, value in enumerate((torch.nan, torch.inf, -torch.inf, 3e38, -1e20), start=3):
        rows = torch.arange(first, count, 23)
        boxes[rows, torch.randint(4, rows.shape)] = value
    for threshold in (0.0, 0.25):
        check_nms(boxes, scores, device, threshold)


@pytest.mark.parametrize("threshold", [0.3, 0.4, 0.5, 0.6])
def test_integer_boxes_with_ious_at_the_threshold(device, threshold):
    low = torch.randint(12, (900, 2))
    boxes, scores = torch.cat((low, low + torch.randint(1, 8, (900, 2))), dim=1).float(), torch.rand(900)
    keep = yc.nms(boxes.to(device), scores.to(device), threshold)
    assert keep.tolist() == yc.reference.nms(boxes, scores, threshold).tolist()


@pytest.mark.parametrize("count", [200, 1200])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_and_strides(device, dtype, count):
    boxes, scores = make_boxes(count)
    rows = torch.cat((boxes, scores[:, None]), dim=1).to(device, dtype).T.contiguous().T
    wide = rows.cpu().to(torch.promote_types(dtype, torch.float32))
    assert yc.nms(rows[:, :4], rows[:, 4], 0.5).tolist() == torchvision.ops.nms(wide[:, :4], wide[:, 4], 0.5).tolist()


def test_float64_scores_are_not_rounded(device):
    boxes = torch.tensor([[0.0, 0, 1, 1]] * 2, dtype=torch.float64)
    assert check_nms(boxes, torch.tensor([1, 1 + 1e-12], dtype=torch.float64), device).tolist() == [1]


@pytest.mark.parametrize("count", [0, 500, 4300])
@pytest.mark.parametrize(
    "labels",
    [
        torch.arange(80),
        torch.tensor([-(2**62), -1, 0, 2**32, 2**62]),
        torch.tensor([0.0, -0.0, 0.5, 7]),
        torch.arange(3, dtype=torch.uint8),
    ],
    ids=["80", "wide", "float", "uint8"],
)
def test_batched(device, labels, count):
    boxes, scores = make_boxes(count)
    idxs = labels[torch.randint(len(labels), (count,))]
    survivors = torch.zeros(count, dtype=torch.bool)
    for label in labels:
        own = (idxs == label).nonzero().flatten()
        survivors[own[torchvision.ops.nms(boxes[own], scores[own], 0.5)]] = True
    order = scores.argsort(descending=True)
    keep = yc.batched_nms(boxes.to(device), scores.to(device), idxs.to(device), 0.5)
    assert keep.tolist() == order[survivors[order]].tolist()
    assert count > 500 or keep.tolist() == yc.reference.batched_nms(boxes, scores, idxs, 0.5).tolist()


def test_a_million_boxes(real_device):
    """Overlapping pairs on a lattice: the better of each pair survives."""
    sites = torch.cartesian_prod(torch.arange(1000.0), torch.arange(500.0)) * 20
    low, scores = torch.cat((sites, sites + 1)), torch.randperm(1_000_000).float()
    keep = yc.nms(torch.cat((low, low + 10), dim=1).to(real_device), scores.to(real_device), 0.5)
    assert torch.equal(scores[keep.cpu()], scores.view(2, -1).amax(0).sort(descending=True).values)


@pytest.mark.parametrize("threshold", [0.0, 0.05, 0.25, 0.75])
def test_boxes_of_all_sizes_in_places_far_apart(real_device, threshold):
    boxes, scores = make_boxes(6000)
    scale = 10.0 ** torch.tensor([-19, -2, -1, -0.5, 0, 0, 0.5, 1, 3, 15]).repeat(600)[:, None]
    boxes = boxes * scale
    boxes[::7] -= 1e5 * scale[::7]
    boxes[::5, 1::2] /= 30
    check_nms(boxes, scores, real_device, threshold)


def test_far_boxes_and_mixed_sizes_stay_quick(real_device):
    """Three lattices of boxes that all survive. Comparing every pair would take minutes."""
    low = torch.cartesian_prod(torch.arange(500.0), torch.arange(300.0)) * 2
    lattice = torch.cat((low, low + 1), dim=1)
    boxes = torch.cat((lattice, lattice + 1e6, lattice * 100)).to(real_device)
    assert len(yc.nms(boxes, torch.rand(len(boxes)).to(real_device), 0.5)) == len(boxes)


@pytest.mark.parametrize(("beta", "diou"), [(1.0, 0.6 - 4 / 164), (0.6, 0.6 - (4 / 164) ** 0.6)])
def test_diou_of_a_known_pair(device, beta, diou):
    """The IoU is 0.6, the centres lie 2 apart, and the hull is 10 by 8. The third box shares the first one's centre."""
    boxes = torch.tensor([[0.0, 0, 8, 8], [2, 0, 10, 8], [0, 1, 8, 7]], device=device)
    scores = torch.tensor([0.9, 0.8, 0.7], device=device)
    for module in (yc, yc.reference):
        assert module.nms(boxes, scores, diou + 1e-5, diou_beta=beta).tolist() == [0, 1]
        assert module.nms(boxes, scores, diou - 1e-5, diou_beta=beta).tolist() == [0]


@pytest.mark.parametrize(
    ("count", "dtype", "threshold"),
    [(500, torch.float64, -0.25), (900, torch.float32, 0.2), (1300, torch.float32, 0.1)],
)
def test_diou(device, count, dtype, threshold):
    boxes, scores = make_boxes(count)
    boxes, idxs = boxes.to(dtype), torch.randint(2, (count,))
    keep = yc.batched_nms(boxes.to(device), scores.to(device), idxs.to(device), threshold, diou_beta=0.6).tolist()
    assert keep == yc.reference.batched_nms(boxes, scores, idxs, threshold, diou_beta=0.6).tolist()
    assert len(keep) > len(yc.batched_nms(boxes.to(device), scores.to(device), idxs.to(device), threshold))


@pytest.mark.parametrize("beta", [0, -1, torch.inf, torch.nan])
def test_bad_diou_beta(beta):
    for module in (yc, yc.reference):
        with pytest.raises(ValueError, match="diou_beta must be a positive number"):
            module.nms(*make_boxes(3), 0.5, diou_beta=beta)


@pytest.mark.parametrize(("count", "launches"), [(1024, 1), (1025, 5)])
def test_launches_and_the_one_sync(pretend_gpu, count, launches):
    boxes, scores = make_boxes(count, device=pretend_gpu.device)
    with pretend_gpu.counting() as counts:
        yc.nms(boxes, scores, 0.5)
    assert (counts.operations.total(), counts.syncs.total()) == (launches, 1)
