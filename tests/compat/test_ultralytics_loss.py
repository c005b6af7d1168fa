"""`v8DetectionLoss` against the real one, in each release. See tests/peers.py for how to install them."""

from functools import cache, partial

import pytest
import torch

from tests import peers
from tests.task_aligned_cases import make_outputs, make_rows, ultralytics_batch, ultralytics_model, ultralytics_preds
from yolo_cuda import reference
from yolo_cuda.compat.ultralytics import v8DetectionLoss

# With fewer than 640 cells, torch.topk fills a small box's ten places with arbitrary cells of rank 0.
SIZE = (192, 256)
FORMS = {
    "8.3.0": {"small_boxes": "unchanged", "returns": "sum"},
    "8.4.0": {"small_boxes": "first_stride", "returns": "tensor"},
    "8.4.190": {"small_boxes": "second_stride", "returns": "dict"},
}


@cache
def theirs(release=peers.LATEST):
    return peers.load("ultralytics", release=release)


def rows_off_the_top_edge(count, **options):
    """The original fills up a top-k with the first cells, and matches them at a score of 0 if they are candidates."""
    rows = make_rows(count, **options)
    rows[:, 3] = 0.1 + 0.9 * rows[:, 3]
    rows[:, 5] *= 0.9
    return rows


def assert_same_loss(ours, original, preds, outputs, targets):
    results = []
    for criterion in (ours, original):
        loss, logged = criterion(preds, ultralytics_batch(targets))
        mixed = loss.flatten() @ torch.linspace(1, 3, loss.numel())
        grads = torch.autograd.grad(mixed, outputs, retain_graph=True, materialize_grads=True)
        results.append((loss, logged, grads))
    assert type(results[0][1]) is type(results[1][1])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("release", peers.RELEASES)
@pytest.mark.parametrize(("strides", "per_image"), [((8, 16, 32), 40), ((8, 16, 32), 0), ((4, 8), 7)])
def test_loss_and_gradients(release, strides, per_image):
    model, outputs = ultralytics_model(strides=strides), make_outputs(size=SIZE, strides=strides)
    preds = ultralytics_preds(*outputs, SIZE, strides, as_heads=release == "8.3.0")
    criteria = v8DetectionLoss(model, **FORMS[release]), theirs(release).v8DetectionLoss(model)
    assert_same_loss(*criteria, (None, preds), outputs, rows_off_the_top_edge(per_image))


@pytest.mark.parametrize("release", peers.RELEASES)
def test_whole_pixel_labels_put_edges_on_centres(release):
    size = (208, 304)  # the fractions are then inexact
    low = 4 * torch.randint(4, 30, (120, 2))
    sides = 4 * torch.randint(1, 16, (120, 2))
    targets = make_rows(60)
    targets[:, 2:] = torch.cat((low + sides / 2, sides), dim=1) / torch.tensor([size[1], size[0]] * 2)
    model, outputs = ultralytics_model(strides=(8, 16)), make_outputs(size=size, strides=(8, 16))
    preds = ultralytics_preds(*outputs, size, (8, 16), as_heads=release == "8.3.0")
    criteria = v8DetectionLoss(model, **FORMS[release]), theirs(release).v8DetectionLoss(model)
    assert_same_loss(*criteria, preds, outputs, targets)


@pytest.mark.parametrize("release", peers.RELEASES[1:])
@pytest.mark.parametrize("bins", [1, 16])
def test_as_the_branches_of_the_end_to_end_loss(release, bins):
    model, branches = ultralytics_model(bins=bins), [make_outputs(size=SIZE, bins=bins) for _ in range(2)]
    preds = dict(zip(("one2many", "one2one"), (ultralytics_preds(*branch, SIZE) for branch in branches), strict=True))
    end_to_end = partial(theirs(release).E2ELoss, model)
    ours = end_to_end(partial(v8DetectionLoss, **FORMS[release]))
    assert_same_loss(ours, end_to_end(), preds, [*branches[0], *branches[1]], rows_off_the_top_edge(25))


def test_class_weights_and_options_that_change_between_calls():
    model, outputs = ultralytics_model(class_weights=torch.tensor([0.3, 1, 4])), make_outputs(size=SIZE)
    criteria = v8DetectionLoss(model), theirs().v8DetectionLoss(model)
    model.args.box = 2
    for criterion in criteria:
        criterion.assigner.alpha, criterion.assigner.topk2 = 1.0, 3
    assert_same_loss(*criteria, ultralytics_preds(*outputs, SIZE), outputs, rows_off_the_top_edge(12))


def test_the_assignment_that_segment_and_pose_build_on():
    model, targets = ultralytics_model(), rows_off_the_top_edge(9, batch=3)
    arguments = ultralytics_preds(*make_outputs(3, SIZE), SIZE), ultralytics_batch(targets[targets[:, 0] != 1][2:])
    criteria = v8DetectionLoss(model), theirs().v8DetectionLoss(model)
    torch.testing.assert_close(*(criterion.get_assigned_targets_and_loss(*arguments) for criterion in criteria))


@pytest.mark.parametrize("per_image", [5, 0])
def test_on_a_gpu_it_equals_the_reference_without_a_sync(pretend_gpu, per_image):
    size, device = (64, 96), pretend_gpu.device
    outputs, targets = make_outputs(size=size, device=device), make_rows(per_image, device=device).flip(0)
    criterion = v8DetectionLoss(ultralytics_model(device=device))
    arguments = ultralytics_preds(*outputs, size), ultralytics_batch(targets)
    with pretend_gpu.counting() as counts:
        loss, logged = criterion(*arguments)
        torch.autograd.grad(loss.sum(), outputs)
        (matched, numbers, *_), _, _ = criterion.get_assigned_targets_and_loss(*arguments)
    assert not counts.syncs
    expected = reference.TaskAlignedLoss()(*outputs, targets, size)
    torch.testing.assert_close(loss.sum(), 2 * expected.total)
    torch.testing.assert_close(logged["cls_loss"], 0.5 * expected.cls.detach())
    assert torch.equal(matched, expected.assigned >= 0)
    assert torch.equal(numbers[matched], expected.assigned[matched] % max(per_image, 1))


def test_unknown_forms_and_grids_are_named():
    with pytest.raises(ValueError, match="small_boxes must be one of"):
        v8DetectionLoss(ultralytics_model(), small_boxes="8.3")
    preds = ultralytics_preds(*make_outputs(size=SIZE), SIZE, strides=(8, 32, 16))
    with pytest.raises(ValueError, match="the heads' grids are"):
        v8DetectionLoss(ultralytics_model())(preds, ultralytics_batch(make_rows(1)))
