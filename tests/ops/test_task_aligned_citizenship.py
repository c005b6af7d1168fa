"""The task-aligned loss as a part of PyTorch: compilers, graphs, the autograd rules, and what it asks of a GPU."""

import copy
import pickle

import pytest
import torch
from torch import nn

from tests import emulator
from tests.task_aligned_cases import make_outputs, make_rows
from yolo_cuda.ops import TaskAlignedLoss, native, task_aligned

SIZE = (64, 96)


class Criterion(nn.Module):
    def __init__(self):
        super().__init__()
        self.loss = TaskAlignedLoss(second_topk=3, class_weights=[1.0, 2.0, 0.5])

    def forward(self, boxes, scores, targets, size=SIZE):
        loss = self.loss(boxes, scores, targets, size)
        return loss.total + loss.cls, loss.assigned


def inputs(device, batch=2, per_image=4, size=SIZE):
    return *make_outputs(batch, size, device=device), make_rows(per_image, batch, device=device)


def step(criterion, boxes, scores, *others):
    total, assigned = criterion(boxes, scores, *others)
    return total.detach(), assigned, torch.autograd.grad(3 * total, (boxes, scores))


def test_compile_fullgraph_with_changing_shapes(hardware):
    torch.compiler.reset()
    criterion = Criterion().to(hardware)
    compiled = torch.compile(criterion, fullgraph=True, backend="aot_eager")
    for batch, per_image, size in ((2, 4, SIZE), (3, 2, (96, 64))):
        arguments = (*inputs(hardware, batch, per_image, size), size)
        torch.testing.assert_close(step(compiled, *arguments), step(criterion, *arguments), rtol=0, atol=0)


def test_an_exported_loss_has_gradients(hardware):
    criterion, arguments = Criterion().to(hardware), inputs(hardware)
    exported = torch.export.export(criterion, tuple(value.detach() for value in inputs(hardware))).module()
    torch.testing.assert_close(step(exported, *arguments), step(criterion, *arguments), rtol=0, atol=0)


def test_opcheck(hardware):
    boxes, scores, targets = (value.detach() for value in inputs(hardware))
    arguments = (boxes, scores.half(), targets, torch.rand(3, device=hardware), list(SIZE), TaskAlignedLoss()._recipe())
    upstream = (torch.rand(3, device=hardware), None)
    backward_arguments = (*arguments, *upstream, *task_aligned._loss(*arguments)[2:])
    for operator, given in ((task_aligned._loss, arguments), (task_aligned._loss_backward, backward_arguments)):
        assert set(torch.library.opcheck(operator.registered, tuple(operator.flatten(*given))).values()) == {"SUCCESS"}


@pytest.mark.parametrize("targets_on_cpu", [False, True])
def test_no_host_sync_and_six_kernels(pretend_gpu, targets_on_cpu):
    boxes, scores, targets = inputs(pretend_gpu.device)
    targets = targets.cpu() if targets_on_cpu else targets
    with pretend_gpu.counting() as counts:
        torch.autograd.grad(TaskAlignedLoss()(boxes, scores, targets, SIZE).total, (boxes, scores))
    assert not counts.syncs
    assert counts.operations.total() <= 10, counts.operations


def test_cuda_graph_replay(hardware):
    if hardware.type != "cuda":
        pytest.skip("needs a GPU")
    criterion, arguments = Criterion().to(hardware), inputs(hardware)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(criterion, *arguments)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = step(criterion, *arguments)
    fresh = inputs(hardware)
    for old, new in zip(arguments, fresh, strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    torch.testing.assert_close(captured, step(criterion, *fresh), rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(real_device, mode):
    criterion, arguments = Criterion().to(real_device), inputs(real_device)
    with mode():
        total, _ = criterion(*(value.clone() for value in arguments))
    assert not total.requires_grad
    assert total == criterion(*arguments)[0]


def test_thread_count_does_not_change_the_bits():
    arguments = (*inputs("cpu", 5, 30, (320, 320)), (320, 320))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(step(Criterion(), *arguments))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_pickle_and_deepcopy(duplicate):
    criterion, arguments = Criterion(), inputs("cpu")
    assert duplicate(criterion)(*arguments)[0] == criterion(*arguments)[0]


def test_backward_twice_and_scaling_in_place(real_device):
    boxes, scores, targets = inputs(real_device)
    for part in TaskAlignedLoss()(boxes, scores, targets, SIZE)[:2]:
        first = torch.autograd.grad(part, (boxes, scores), retain_graph=True)
        part *= 2
        second = torch.autograd.grad(part, (boxes, scores), retain_graph=True)
        torch.testing.assert_close(second, [2 * grad for grad in first], rtol=0, atol=0)


def test_double_backward_is_refused():
    boxes, scores, targets = inputs("cpu")
    (grad,) = torch.autograd.grad(Criterion()(boxes, scores, targets)[0], scores, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        grad.square().sum().backward()


@pytest.mark.parametrize("changed", ["scores", "assigned"])
def test_changing_what_backward_reads_is_refused(changed):
    boxes, scores, targets = inputs("cpu")
    total, assigned = Criterion()(boxes, scores, targets)
    (scores if changed == "scores" else assigned).detach().add_(1000)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_memory_grows_with_cells_plus_boxes(emulated_module, monkeypatch):
    size, boxes, scratch = (320, 320), 200, []

    def allocate(count):
        scratch.append(torch.empty(count, dtype=torch.uint8))
        return scratch[-1]

    arguments = (*make_outputs(1, size), make_rows(boxes, 1, largest=0.1), None, size)
    with emulator.using(emulated_module):
        monkeypatch.setattr(native, "where", lambda _: (0, 0, allocate))
        results = task_aligned._loss(*arguments, TaskAlignedLoss(second_topk=3)._recipe())
    assert sum(tensor.nbytes for tensor in (*scratch, *results)) <= 53 * 2100 + 200 * boxes
