"""Random shapes, strides and options against the reference, and inputs past 32-bit and grid limits."""

import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import yolo_cuda as yc
from tests import emulator
from tests.cases import DTYPES, make_boxes, make_heads, make_targets, small_spec
from tests.ops.test_decode import check_decode
from tests.ops.test_loss import OPTIONS, check_loss
from tests.ops.test_postprocess import check as check_postprocess
from yolo_cuda.ops.norm_act import batch_norm_act

seeded = settings(
    max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
huge = pytest.mark.skipif(not os.environ.get("YOLO_CUDA_HUGE"), reason="needs 14 GB: set YOLO_CUDA_HUGE=1")


@st.composite
def problems(draw):
    """A spec and heads whose axes lie in memory in any order, with gaps and a storage offset."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    strides = draw(st.lists(st.sampled_from([4, 8, 16]), min_size=1, max_size=5))
    anchors = [(2 + 30 * torch.rand(draw(st.integers(1, 4)), 2)).tolist() for _ in strides]
    variant = draw(st.sampled_from([(1.0, "exp"), (1.2, "exp"), (2.0, "square")]))
    spec = yc.HeadSpec(anchors, strides, draw(st.sampled_from([1, 2, 11, 40])), *variant)
    size = (16 * draw(st.integers(1, 3)), 16 * draw(st.integers(1, 5)))
    heads = make_heads(spec, draw(st.integers(1, 3)), size, dtype=draw(st.sampled_from(DTYPES)), layout="5d")
    layouts = []
    for head in heads:
        memory_strides, step = [0] * 5, draw(st.sampled_from([1, 1, 2]))
        for axis in draw(st.permutations(range(5))):
            memory_strides[axis] = step
            step *= head.shape[axis] + draw(st.sampled_from([0, 0, 0, 1]))
        layouts.append((memory_strides, draw(st.integers(0, 5)), step))
    return spec, list(zip(heads, layouts, strict=True))


def place(heads, device):
    return [
        torch.full((offset + length,), torch.nan, dtype=head.dtype, device=device)
        .as_strided(head.shape, strides, offset)
        .copy_(head)
        .requires_grad_()
        for head, (strides, offset, length) in heads
    ]


@seeded
@given(
    problem=problems(),
    options=st.sampled_from(OPTIONS),
    count=st.integers(0, 40),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_random_problems(device, problem, options, count, flags):
    spec, heads = problem[0], place(problem[1], device)
    check_decode(heads, spec)
    check_loss(heads, make_targets(spec, count, len(heads[0])), spec, **options)
    check_postprocess([head.detach() for head in heads], spec, 0.3, 0.3, 40, *flags)


@seeded
@given(
    count=st.integers(0, 1400), seed=st.integers(0, 99), threshold=st.floats(0, 1, width=32), groups=st.integers(1, 9)
)
def test_random_boxes(device, count, seed, threshold, groups):
    torch.manual_seed(seed)
    boxes, scores = make_boxes(count, "scattered" if seed % 2 else "clustered")
    arguments = (boxes.round(), scores.round(decimals=2), torch.randint(groups, (count,)))
    keep = yc.batched_nms(*(value.to(device) for value in arguments), threshold)
    assert keep.tolist() == yc.reference.batched_nms(*arguments, threshold).tolist()


def test_batch_above_the_grid_limit(real_device):
    spec, batch = yc.HeadSpec([[(4, 4)]], [8], 1), 66_000
    heads = make_heads(spec, batch, (8, 8), real_device, grad=True)
    check_decode(heads, spec)
    check_loss(heads, make_targets(spec, 500, batch), spec)
    rows = yc.decode(heads, spec)
    assert torch.equal(yc.postprocess(heads, spec, max_det=1).counts, (rows[..., 4] * rows[..., 5] > 0.25).sum(1))


@huge
def test_more_than_2_to_the_31_elements(hardware):
    spec = yc.HeadSpec([[(9, 9)]], [8], 1019)
    (last,) = make_heads(spec, 1, (256, 256), hardware, torch.bfloat16, grad=True)
    batch = 2**31 // last.numel() + 2
    head = last.new_full((batch, *last.shape[1:]), -20)
    head[-1] = last.detach()
    targets = make_targets(spec, 5, 1, hardware)
    moved = targets + targets.new_tensor([batch - 1, 0, 0, 0, 0, 0])

    found, expected = (yc.postprocess([value], spec).to_list()[-1] for value in (head, last))
    assert torch.equal(found, expected)
    (grad,) = torch.autograd.grad(yc.YoloLoss(spec)([head.requires_grad_()], moved).total * batch, head)
    torch.testing.assert_close(grad[-1:], torch.autograd.grad(yc.YoloLoss(spec)([last], targets).total, last)[0])
    del grad
    assert torch.equal(yc.decode([head], spec)[-1:], yc.decode([last], spec))


@pytest.mark.skipif(emulator.SANITIZE or not Path("/proc/self/statm").exists(), reason="needs plain resident sizes")
def test_ten_thousand_calls_leak_nothing(hardware):
    spec = small_spec()
    heads, targets = make_heads(spec, 1, (32, 32), hardware, grad=True), make_targets(spec, 4, 1, hardware)
    criterion, norm = yc.YoloLoss(spec), torch.nn.BatchNorm2d(24).to(hardware)
    boxes, scores = make_boxes(30, device=hardware)

    def memory_after(calls):
        for _ in range(calls):
            total = criterion(heads, targets).total + yc.decode(heads, spec).sum()
            torch.autograd.grad(total + batch_norm_act(heads[2], norm, 0.1).sum(), heads)
            yc.postprocess(heads, spec, max_det=10).to_list()
            yc.nms(boxes, scores, 0.5)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return resident + (torch.cuda.memory_allocated() if hardware.type == "cuda" else 0)

    before = memory_after(500)
    assert memory_after(10_000) - before < 10_000 * 32  # less than the smallest allocation for each call
