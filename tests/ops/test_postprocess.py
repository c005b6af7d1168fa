import pytest
import torch

import yolo_cuda as yc
from tests.cases import DTYPES, GOLDEN, LAYOUTS, load_golden, make_heads, small_spec
from yolo_cuda.reference.suppression import select


def check(
    heads,
    spec,
    conf_thres=0.25,
    iou_thres=0.45,
    max_det=300,
    multi_label=False,
    agnostic=False,
    classes=None,
    diou_beta=None,
):
    """Bit for bit against the reference on the same decoded rows, so that no near-tie can differ."""
    options = (conf_thres, iou_thres, max_det, multi_label, agnostic, classes, diou_beta)
    found = yc.postprocess(heads, spec, *options)
    expected = select(yc.decode(heads, spec).cpu(), *options)
    torch.testing.assert_close([field.cpu() for field in found], list(expected), rtol=0, atol=0)
    return found


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts_and_dtypes(device, dtype, layout):
    spec = small_spec()
    assert (check(make_heads(spec, device=device, dtype=dtype, layout=layout), spec, 0.4).counts > 20).all()


@pytest.mark.parametrize(
    "options",
    [
        {"multi_label": True},
        {"agnostic": True},
        {"multi_label": True, "agnostic": True, "iou_thres": 0.1},
        {"classes": [0, 4]},
        {"classes": [1], "multi_label": True},
        {"classes": []},
        {"max_det": 0},
        {"max_det": 1},
        {"max_det": 33},
        {"max_det": 5000, "iou_thres": 1.0},
        {"conf_thres": 1.0},
        {"iou_thres": 0.0},
        {"iou_thres": 0.1, "diou_beta": 0.6},
        {"iou_thres": 0.1, "diou_beta": 1.0, "multi_label": True, "agnostic": True, "conf_thres": 0.05},
    ],
    ids=str,
)
def test_options(device, options):
    spec = small_spec(5, scale_xy=2.0, wh="square")
    check(make_heads(spec, device=device), spec, **options)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("classes", [10, 11, 21, 80, 81, 161, 321])
def test_class_counts_around_team_sizes(device, classes, multi_label):
    """Whole-number logits tie across the lanes that share a row."""
    spec = yc.HeadSpec([[(9, 9)], [(4, 4)]], [8, 4], classes)
    heads = [head.round() for head in make_heads(spec, 1, (24, 24), device, scale=1.5)]
    heads[1][0, -1, 0] = torch.nan
    assert check(heads, spec, 0.55, max_det=60, multi_label=multi_label).counts > 5


@pytest.mark.parametrize("multi_label", [False, True])
def test_so_many_rows_that_a_warp_takes_them_in_turns(device, multi_label):
    spec = yc.HeadSpec([[(3, 3)]], [1], 41)
    (head,) = make_heads(spec, 1, (3, 5471), device)
    head[:, 4, :, 50:-50] = -20
    assert check([head], spec, 0.5, multi_label=multi_label).counts > 30


@pytest.mark.parametrize("name", GOLDEN)
def test_golden(device, name):
    spec, heads, data = load_golden(name, device)
    for module in (yc, yc.reference):
        (found,) = module.postprocess([head[:1] for head in heads], spec, 0.5, 0.5, max_det=11_000).to_list()
        torch.testing.assert_close(found.cpu().double(), data["detections0"].double(), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("rows", [1, 127, 129, 1023, 1024, 1025, 2050])
def test_candidate_counts_around_chunk_edges(device, rows):
    spec = yc.HeadSpec([[(3, 3)]], [1], 1)
    check(make_heads(spec, 1, (1, rows), device), spec, conf_thres=0.0, max_det=rows)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("scale", [1.0, 0.0], ids=["random", "all-equal"])
def test_every_class_of_every_anchor_is_a_candidate(device, scale, dtype):
    spec = small_spec(12)
    heads = make_heads(spec, 1, device=device, dtype=dtype, scale=scale)
    check(heads, spec, conf_thres=0.0, iou_thres=0.05, max_det=1500, multi_label=True)


def test_the_worst_candidate_is_reached(device):
    """3,000 better boxes all suppress each other, so any cap on candidates would lose the second detection."""
    spec = yc.HeadSpec([[(1e6, 1e6)]], [1], 1)
    head = torch.zeros(1, 6, 1, 3001, device=device)
    head[0, 4] = torch.linspace(5, 0.5, 3001)
    head[0, 2, 0, -1] = -10
    assert check([head], spec).indices[0, :3].tolist() == [0, 3000, -1]


def test_saturated_scores_tie_on_the_lowest_class(device):
    spec = yc.HeadSpec([[(1, 1)]], [8], 3)
    head = torch.tensor([0.0, 0, 0, 0, 3, -1, 30, 40], device=device).view(1, 8, 1, 1)
    assert check([head], spec).labels[0, 0] == 1


@pytest.mark.parametrize("multi_label", [False, True])
def test_non_finite_logits(device, multi_label):
    spec = small_spec()
    heads = make_heads(spec, device=device)
    for head in heads:
        for value in (torch.nan, torch.inf, -torch.inf, 1e4, -1e4):
            head[torch.rand(head.shape) < 0.02] = value
    found = check(heads, spec, multi_label=multi_label)
    assert found.boxes.isfinite().all()
    assert (found.counts > 20).all()


@pytest.mark.parametrize("classes", [1203, 1300])
def test_many_classes_with_a_filter(device, classes):
    spec = yc.HeadSpec([[(9, 9)]], [8], classes)
    found = check(make_heads(spec, 1, (16, 24), device), spec, 0.05, multi_label=True, classes=[0, 31, 32, classes - 1])
    assert classes - 1 in found.labels


def test_a_batch_too_large_for_one_workspace(device):
    spec = yc.HeadSpec([[(9, 9)]], [1], 4000)
    head = torch.full((3, 1, 1, 3000, 1), -20.0, device=device)
    head[0, 0, 0, 5], head[2, 0, 0, 9] = 1.0, 2.0
    found = yc.postprocess([head.expand(-1, -1, -1, -1, 4005)], spec, multi_label=True, max_det=2)
    assert found.indices.tolist() == [[5, 5], [-1, -1], [9, 9]]


def test_to_list_and_empty_batch(device):
    spec = small_spec()
    heads = make_heads(spec, device=device, grad=True)
    found = yc.postprocess(heads, spec, conf_thres=0.6)
    for image, rows in enumerate(found.to_list()):
        count = found.counts[image]
        assert not rows.requires_grad
        assert torch.equal(rows[:, :4], found.boxes[image, :count])
        assert torch.equal(rows[:, 4], found.scores[image, :count])
        assert torch.equal(rows[:, 5].long(), found.labels[image, :count])
    assert yc.postprocess([head[:0] for head in heads], spec).to_list() == []


def test_launches_without_a_sync(pretend_gpu):
    spec = small_spec()
    heads = make_heads(spec, device=pretend_gpu.device)
    with pretend_gpu.counting() as counts:
        yc.postprocess(heads, spec, classes=[1], diou_beta=0.6)
    assert (counts.operations.total(), counts.syncs.total()) == (3, 0)
