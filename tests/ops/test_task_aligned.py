"""The task-aligned loss against its twin, and against values worked out by hand."""

import math

import pytest
import torch

from tests.cases import DTYPES, as_float64, assert_grads_close
from tests.task_aligned_cases import LAYOUTS, make_outputs, make_rows
from yolo_cuda import ops, reference

SIZE = (64, 96)
BOTH = pytest.mark.parametrize("implementation", [ops, reference], ids=["kernels", "reference"])


def mixed(loss):
    """Reaches each part directly and through the total, with gradients that are not 1."""
    return 0.7 * loss.total + 2 * loss.box - 3 * loss.cls + 5 * loss.dfl


def assert_matches_twin(outputs, targets, size=SIZE, **options):
    ours = ops.TaskAlignedLoss(**options)(*outputs, targets, size)
    exact_outputs = as_float64(outputs)
    exact = reference.TaskAlignedLoss(**options)(*exact_outputs, targets.cpu(), size)
    real, rtol = (torch.float64, 1e-10) if outputs[0].dtype == torch.float64 else (torch.float32, 1e-5)
    assert torch.equal(ours.assigned.cpu(), exact.assigned)
    for part, expected in zip(ours[:4], exact[:4], strict=True):
        torch.testing.assert_close(part.cpu(), expected.to(real), rtol=rtol, atol=0)
    torch.testing.assert_close(ours.target_scores.cpu(), exact.target_scores.to(real), rtol=10 * rtol, atol=rtol / 10)
    grads = torch.autograd.grad(mixed(ours), outputs)
    assert [grad.dtype for grad in grads] == [output.dtype for output in outputs]
    assert_grads_close(grads, torch.autograd.grad(mixed(exact), exact_outputs))
    return ours, grads


@pytest.mark.parametrize(
    ("dtype", "layout"), [*zip(DTYPES, LAYOUTS, strict=True), *zip(DTYPES, LAYOUTS[::-1], strict=True)]
)
def test_dtypes_and_layouts(device, dtype, layout):
    outputs = make_outputs(device=device, dtype=dtype, layout=layout)
    loss, grads = assert_matches_twin(outputs, make_rows(6, device=device), class_weights=[0.5, 1, 3])
    assert (loss.assigned >= 0).sum() > 20
    if layout != "sliced":
        assert [grad.stride() for grad in grads] == [output.stride() for output in outputs]


def test_boxes_and_scores_may_differ_in_type_and_layout(device):
    boxes, scores = (
        make_outputs(device=device, dtype=torch.float16)[0],
        make_outputs(device=device, layout="cells_first")[1],
    )
    assert_matches_twin([boxes, scores], make_rows(6, device=device))


@pytest.mark.parametrize(
    "options",
    [
        {"topk": 1},
        {"topk": 7, "second_topk": 1},
        {"topk": 13, "second_topk": 4, "alpha": 1.0, "beta": 2.5},
        {"topk": 70, "second_topk": 40, "alpha": 0.0},
        {"topk": 1000, "epsilon": 0.1},
        {"widen_below": 0},
        {"widen_below": 8, "widen_to": 24, "box_weight": 1.0, "cls_weight": 0.0, "dfl_weight": 4.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("bins", [16, 1])
def test_options(device, options, bins):
    assert_matches_twin(make_outputs(bins=bins, device=device), make_rows(9, device=device, largest=1), **options)


@pytest.mark.parametrize(
    ("batch", "size", "classes", "bins", "strides"),
    [
        (1, (8, 8), 1, 2, (8,)),
        (3, (104, 72), 1, 5, (16, 32)),
        (1, (32, 64), 1203, 16, (8, 16, 32)),
        (2, (64, 64), 2, 19, (4, 8, 16, 32, 64)),
        (2, (60, 90), 7, 8, (30, 10, 6)),
    ],
)
def test_shapes(device, batch, size, classes, bins, strides):
    outputs = make_outputs(batch, size, classes, bins, strides, device)
    weights = 0.5 + torch.rand(classes)
    assert_matches_twin(outputs, make_rows(5, batch, classes, device), size, strides=strides, class_weights=weights)


def test_crowded_rows_in_no_order_with_a_box_that_covers_the_image(device):
    targets = torch.cat((make_rows(60), torch.tensor([[1, 2, 0.5, 0.5, 1, 1], [0, 1, 0.5, 0.5, 2, 2]])))
    size = (160, 224)
    assert_matches_twin(make_outputs(size=size, device=device), targets[torch.randperm(122)].to(device), size)


@pytest.mark.parametrize("count", [300, 2100])
def test_many_rows_get_smaller_blocks(device, count):
    targets = torch.cat((make_rows(4, largest=1), torch.full((count, 6), -1)))
    assert_matches_twin(make_outputs(size=(128, 128), device=device), targets.to(device), (128, 128))


def test_two_thousand_boxes_at_1280():
    """The twin would need gigabytes, so it gets the boxes of one corner, which share no cell with the others."""
    size, corner, others = (1280, 1280), make_rows(40, 1), make_rows(1960, 1, largest=0.2)
    corner[:, 2:] /= 4
    others[:, 2:] *= torch.tensor([0.6, 1, 0.6, 1])
    others[:, 2] += 0.4
    outputs = make_outputs(1, size)
    loss = ops.TaskAlignedLoss()(*outputs, torch.cat((corner, others)), size)
    with torch.no_grad():
        expected = reference.TaskAlignedLoss()(*outputs, corner, size)
    in_corner = loss.assigned < len(corner)
    assert torch.equal(torch.where(in_corner, loss.assigned, -1), expected.assigned)
    torch.testing.assert_close(loss.target_scores * in_corner, expected.target_scores, rtol=1e-4, atol=1e-6)
    assert (~in_corner).sum() > 5000
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss.total, outputs))


@pytest.mark.parametrize("batch", [2, 0])
def test_no_boxes(device, batch):
    loss, grads = assert_matches_twin(make_outputs(batch, device=device), torch.zeros(0, 6, device=device))
    assert loss.box == loss.dfl == 0
    assert not grads[0].any()


def test_rows_that_are_skipped(device):
    outputs, targets = make_outputs(device=device), make_rows(3)
    skipped = torch.tensor([[-1, 9, 7, 7, 7, 7], [0, 1, 0.5, 0.5, 0, 0.4], [1, 1, -0.1, 0, 0.9, 0.9]])
    loss, _ = assert_matches_twin(outputs, torch.cat((targets, skipped)).to(device))
    assert loss.total == ops.TaskAlignedLoss()(*outputs, targets.to(device), SIZE).total


def uniform_outputs(distance, device="cpu"):
    """One 4 x 4 head of two classes, on which every cell predicts the same square, and every score is 0.5."""
    return torch.full((1, 4, 16), distance, device=device), torch.zeros(1, 2, 16, device=device)


@BOTH
def test_worked_example(device, implementation):
    """The box is cell 5's own prediction, 3 x 3 cells. A neighbour has an IoU of 1/2, less 1/25 for the distance."""
    targets = torch.tensor([[0, 1, 12 / 32, 12 / 32, 24 / 32, 24 / 32]], device=device)
    loss = implementation.TaskAlignedLoss((8,), topk=3)(*uniform_outputs(1.5, device), targets, (32, 32))
    assert (loss.assigned[0] == 0).nonzero().flatten().tolist() == [1, 4, 5]  # of four neighbours, the first two
    score = 0.46**6
    total_score = 1 + 2 * score
    expected = [
        2 * score * 0.54 / total_score,
        32 * math.log(2) / total_score,
        2 * score * (2 / 4 * 8 / 32) / total_score,
    ]
    assert [part.item() for part in loss[1:4]] == pytest.approx(expected, rel=1e-4)


@BOTH
def test_a_centre_on_an_edge_is_no_candidate(device, implementation):
    targets = torch.tensor([[0, 0, 12 / 32, 20 / 32, 16 / 32, 16 / 32]], device=device)
    loss = implementation.TaskAlignedLoss((8,))(*uniform_outputs(1.0, device), targets, (32, 32))
    assert (loss.assigned[0] == 0).nonzero().flatten().tolist() == [9]


@BOTH
def test_a_contested_cell_goes_to_the_closest_box_even_if_that_did_not_take_it(device, implementation):
    boxes, scores = uniform_outputs(1.5, device)
    scores[0, 0, 5], scores[0, 1, 5] = 9, -30
    targets = torch.tensor(
        [[0, 0, 12, 12, 20, 20], [0, 0, 12, 12, 28, 28], [0, 1, 12, 12, 24, 24], [0, 1, 12, 12, 24, 24]]
    )
    targets = (targets / torch.tensor([1, 1, 32, 32, 32, 32])).to(device)
    assigned = implementation.TaskAlignedLoss((8,), topk=1)(boxes, scores, targets, (32, 32)).assigned[0]
    assert assigned[5] == 2
    assert 3 not in assigned  # of equal boxes, the first


@pytest.mark.parametrize("bins", [16, 1])
@pytest.mark.parametrize("scale", [30, 65504])
def test_huge_logits_stay_finite(device, bins, scale):
    outputs = [
        (scale * output.detach().sign() * (torch.rand_like(output) < 0.7))
        for output in make_outputs(bins=bins, device=device)
    ]
    outputs = [output.requires_grad_() for output in outputs]
    loss = ops.TaskAlignedLoss()(*outputs, make_rows(9, device=device, largest=1), SIZE)
    assert all(value.isfinite().all() for value in (*loss, *torch.autograd.grad(loss.total, outputs)))


@pytest.mark.parametrize("second_topk", [None, 1])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("which", [0, 1], ids=["boxes", "scores"])
def test_a_nan_or_an_overflow_reaches_the_loss_and_the_gradients(device, which, poison, second_topk):
    outputs, targets = make_outputs(device=device), torch.tensor([[1, 0, 0.5, 0.5, 1, 1]], device=device)
    outputs[which].detach()[1, 2, 17] = poison
    loss = ops.TaskAlignedLoss(second_topk=second_topk)(*outputs, targets, SIZE)
    assert not loss.total.isfinite()
    assert torch.autograd.grad(loss.total, outputs)[which].isnan().any()


def test_the_upstream_gradient_comes_before_the_rounding(device):
    boxes, scores = make_outputs(device=device, dtype=torch.float16)
    scores.detach().fill_(-20)
    loss = ops.TaskAlignedLoss()(boxes, scores, torch.zeros(0, 6, device=device), SIZE)
    (grad,) = torch.autograd.grad(loss.cls * 2**20, scores)
    torch.testing.assert_close(grad, torch.full_like(grad, 2**20 * math.exp(-20)))


def test_the_same_bits_on_every_run_and_at_any_alignment(device):
    (boxes, scores), targets = make_outputs(classes=8, device=device), make_rows(30, device=device)
    shifted = scores.new_empty(scores.numel() + 1)[1:].view_as(scores).copy_(scores.detach()).requires_grad_()
    results = []
    for outputs in ((boxes, scores), (boxes, scores), (boxes, shifted)):
        loss = ops.TaskAlignedLoss(second_topk=3)(*outputs, targets, SIZE)
        results.append((tuple(loss), torch.autograd.grad(loss.total, outputs)))
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=0, atol=0)


def test_expanded_inputs(device):
    outputs = [output[:1].detach().expand(2, -1, -1).requires_grad_() for output in make_outputs(device=device)]
    assert_matches_twin(outputs, make_rows(4, device=device))


BAD_ROWS = {
    "class": [0, 3, 0.5, 0.5, 0.2, 0.2],
    "image index": [2, 0, 0.5, 0.5, 0.2, 0.2],
    "NaN": [0, 0, math.nan, 0.5, 0.2, 0.2],
    "negative": [0, 0, 0.5, 0.5, -0.2, 0.2],
    "not pixels": [0, 0, 1e30, 40, 20, 20],
}


@BOTH
@pytest.mark.parametrize("cause", BAD_ROWS)
def test_a_bad_row_on_the_cpu_is_named(implementation, cause):
    targets = torch.cat((make_rows(2), torch.tensor([BAD_ROWS[cause]])))
    with pytest.raises(ValueError, match=f"row 4 .*{cause}"):
        implementation.TaskAlignedLoss()(*make_outputs(), targets, SIZE)


@BOTH
def test_bad_rows_on_a_gpu_give_a_nan_loss_and_are_left_out(gpu, implementation):
    outputs, targets = make_outputs(device=gpu), make_rows(2, device=gpu)
    with_bad = torch.cat((targets, torch.tensor(list(BAD_ROWS.values()), device=gpu)))
    losses = [implementation.TaskAlignedLoss()(*outputs, rows, SIZE) for rows in (with_bad, targets)]
    assert all(part.isnan() for part in losses[0][:4])
    torch.testing.assert_close(*(torch.autograd.grad(loss.total, outputs) for loss in losses))


@BOTH
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda b, s: (b[:, 1:], s, SIZE), ValueError, r"boxes has shape \[2, 63, 126\], expected \[B, 4\*R, 126\]"),
        (lambda b, s: (b, s, (64, 64)), ValueError, r"expected \[B, 4\*R, 84\] for a 64x64 input"),
        (lambda b, s: (b, s.mT, SIZE), ValueError, r"scores has shape \[2, 126, 3\], expected \[2, C, 126\]"),
        (lambda b, s: (b, s[:1], SIZE), ValueError, "scores has shape"),
        (lambda b, s: (b, s.double(), SIZE), TypeError, "both or neither in float64"),
        (lambda b, s: (b.long(), s, SIZE), TypeError, "boxes must be float32"),
        (lambda b, s: (b, s, (64,)), ValueError, "image_size must be"),
        (lambda b, s: (b, s, 64), ValueError, "image_size must be"),
        (lambda b, s: (b, s[:, :2], SIZE), ValueError, "class_weights has 3 values, expected 2"),
    ],
)
def test_bad_inputs_are_named(implementation, change, error, message):
    boxes, scores, size = change(*make_outputs())
    with pytest.raises(error, match=message):
        implementation.TaskAlignedLoss(class_weights=[1, 2, 3])(boxes, scores, torch.zeros(0, 6), size)


@pytest.mark.parametrize(
    "options",
    [
        {"strides": ()},
        {"strides": (8, 0)},
        {"strides": (8.5,)},
        {"topk": 0},
        {"second_topk": -1},
        {"beta": 0},
        {"alpha": math.nan},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        ops.TaskAlignedLoss(**options)
