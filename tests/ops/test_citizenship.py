"""The operations as parts of PyTorch: compilers, graphs, autocast, threads and the autograd rules."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import yolo_cuda as yc
from tests.cases import make_boxes, make_heads, make_targets, pytorchyolo_model, small_spec, yolov5_model
from yolo_cuda.ops import decoding, loss
from yolo_cuda.ops.norm_act import batch_norm_act, bias_act_

SPEC = small_spec()


def everything(device):
    """A function of heads and targets that uses each differentiable operation and post-processing."""
    criterion, yolov5 = yc.YoloLoss(SPEC, focal_alpha=0.25), yc.compat.yolov5.ComputeLoss(yolov5_model(SPEC, device))
    darknet = pytorchyolo_model(SPEC, device)

    def compute(heads, targets, with_syncs=False):
        loss = criterion(heads, targets)
        total = loss.total + loss.box + yolov5(heads, targets)[0].sum() + yc.decode(heads, SPEC).mean()
        if with_syncs:
            total = total + yc.compat.pytorchyolo.compute_loss(heads, targets, darknet)[0].sum()
        return total, yc.postprocess(heads, SPEC, classes=[0, 2])

    return compute


def step(compute, heads, targets, **options):
    total, detections = compute(heads, targets, **options)
    return total.detach(), tuple(detections), torch.autograd.grad(total, heads)


def inputs(device, batch=2, count=9, **options):
    return make_heads(SPEC, batch, device=device, grad=True, **options), make_targets(SPEC, count, batch, device)


@pytest.mark.parametrize(("backend", "layout"), [("aot_eager", "5d"), ("inductor", "channels_last")])
def test_compile_fullgraph_with_changing_shapes(hardware, backend, layout):
    torch.compiler.reset()
    compute = everything(hardware)
    compiled = torch.compile(compute, fullgraph=True, backend=backend)
    for batch, count, size in ((2, 9, (64, 96)), (3, 4, (96, 64)), (4, 17, (128, 128))):
        arguments = inputs(hardware, batch, count, size=size, layout=layout)
        torch.testing.assert_close(
            step(compiled, *arguments, with_syncs=True), step(compute, *arguments, with_syncs=True)
        )


class Differentiables(nn.Module):
    def __init__(self):
        super().__init__()
        self.criterion, self.yolov5 = yc.YoloLoss(SPEC), yc.compat.yolov5.ComputeLoss(yolov5_model(SPEC))

    def forward(self, targets, *heads):
        loss = self.criterion(heads, targets)
        return loss.total, loss.cls, self.yolov5(heads, targets)[0].sum(), yc.decode(heads, SPEC).mean()


def saved_and_loaded(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    return torch.export.load(file)


RECORDERS = {
    "export": lambda module, example: saved_and_loaded(torch.export.export(module, example)).module(),
    "export, lowered": lambda module, example: torch.export.export(module, example).run_decompositions({}).module(),
    "make_fx": lambda module, example: make_fx(module)(*example),
    "jit.trace": lambda module, example: torch.jit.trace(module, example, check_trace=False),
}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.trace.*", "ignore::FutureWarning")
@pytest.mark.parametrize("recorder", RECORDERS)
def test_recorded_graphs_have_gradients(recorder):
    module, (heads, targets) = Differentiables(), inputs("cpu")
    recorded = RECORDERS[recorder](module, (targets, *(head.detach() for head in heads)))
    heads, targets = inputs("cpu")
    results = [
        [(output, torch.autograd.grad(3 * output, heads, retain_graph=True)) for output in function(targets, *heads)]
        for function in (recorded, module)
    ]
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_recorded_graphs_refuse_tensors_that_do_not_fit():
    heads, targets = inputs("cpu")
    anchors, recipe = yolov5_model(SPEC).model[0].anchors, yc.compat.pytorchyolo.RECIPE
    decode, *losses = (
        make_fx(function)(heads, targets)
        for function in (
            lambda heads, targets: yc.decode(heads, SPEC),
            lambda heads, targets: yc.YoloLoss(SPEC)(heads, targets).total,
            lambda heads, targets: loss.ratio_loss(heads, targets, anchors, 3, recipe),
        )
    )
    for last in (heads[2].repeat(1, 2, 1, 1), heads[2][:, 1:], heads[2][:1], heads[2].half()):
        for graph in (decode, *losses):
            with pytest.raises(ValueError, match="that were traced"):
                graph([*heads[:2], last], targets)
    for wrong in (targets.double(), targets.half(), targets[:, :5]):
        for graph in losses:
            with pytest.raises(ValueError, match="that were traced"):
                graph(heads, wrong)


def test_compiled_options_may_change_between_calls():
    torch.compiler.reset()
    criterion, arguments = yc.YoloLoss(SPEC), inputs("cpu")
    compiled = torch.compile(criterion, fullgraph=True, dynamic=True, backend="aot_eager")
    for criterion.box_weight, criterion.box_loss in ((1.0, "giou"), (2.5, "giou"), (0.5, "mse")):
        assert compiled(*arguments).total == criterion(*arguments).total


def test_compiled_loss_still_refuses_bad_targets():
    heads, targets = inputs("cpu")
    targets[3, 1] = 7
    with pytest.raises(ValueError, match="row 3"):
        torch.compile(yc.YoloLoss(SPEC), fullgraph=True, backend="aot_eager")(heads, targets)


def test_compile_nms(hardware):
    boxes, scores = make_boxes(100, device=hardware)
    compiled = torch.compile(lambda b, s: b[yc.nms(b, s, 0.5)], fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert torch.equal(compiled(boxes, scores), boxes[yc.nms(boxes, scores, 0.5)])


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compile_norm_act(hardware, backend):
    def block(x, norm):
        with torch.no_grad():
            residual = bias_act_(x * 2, norm.bias, 0.1)
        return batch_norm_act(x, norm, 0.1, residual)

    x = torch.randn(2, 8, 5, 5, device=hardware).contiguous(memory_format=torch.channels_last).requires_grad_()
    results = []
    for function in (block, torch.compile(block, fullgraph=True, backend=backend)):
        norm = nn.BatchNorm2d(8).to(hardware)
        output = function(x, norm)
        results.append((output, torch.autograd.grad(output.sin().sum(), [x, *norm.parameters()]), norm.state_dict()))
    torch.testing.assert_close(*results)


def flat(operator, *arguments):
    return operator.registered.overloadpacket, *operator.flatten(*arguments)


def test_opcheck(hardware):
    heads, targets = make_heads(SPEC, device=hardware, layout="channels_last"), make_targets(SPEC, 5, 2, hardware)
    rows, one = yc.decode(heads, SPEC), torch.ones((), device=hardware)
    best_anchor = (heads, targets, SPEC, yc.YoloLoss(SPEC)._recipe())
    ratio = (heads, targets, yolov5_model(SPEC, hardware).model[0].anchors, 3, yc.compat.pytorchyolo.RECIPE)
    cases = [
        flat(decoding._decode, heads, SPEC),
        flat(decoding._decode_backward, heads, SPEC, rows),
        flat(loss._send_targets, targets.cpu(), heads[0], 3),
        flat(loss._yolo_loss, *best_anchor),
        flat(loss._yolo_loss_backward, *best_anchor, one, None, one, None, loss._yolo_loss(*best_anchor)[-1]),
        flat(loss._ratio_loss, *ratio),
        flat(loss._ratio_loss_backward, *ratio, one[None], loss._ratio_loss(*ratio)[-1]),
    ]
    for op, *arguments in cases:
        assert set(torch.library.opcheck(op.default, tuple(arguments)).values()) == {"SUCCESS"}


def test_cuda_graph_replay(gpu):
    compute, (heads, targets) = everything(gpu), inputs(gpu)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step(compute, heads, targets)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        captured = step(compute, heads, targets)
    for _ in range(3):
        new_heads, new_targets = inputs(gpu)
        for old, new in zip((*heads, targets), (*new_heads, new_targets), strict=True):
            old.detach().copy_(new.detach())
        graph.replay()
        torch.testing.assert_close(captured, step(compute, new_heads, new_targets), rtol=0, atol=0)


def test_side_stream(gpu):
    compute, (heads, targets) = everything(gpu), inputs(gpu)
    expected = step(compute, heads, targets)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = [torch.zeros_like(head) for head in heads]
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would run ahead of the copies
        late = [copied.copy_(head.detach()).requires_grad_() for copied, head in zip(late, heads, strict=True)]
        actual = step(compute, late, targets)
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_no_host_sync(gpu):
    compute, arguments = everything(gpu), inputs(gpu)
    torch.cuda.set_sync_debug_mode("error")
    try:
        total, _, _ = step(compute, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()


@pytest.mark.parametrize("targets_device", ["cpu", "cuda"])
def test_the_reference_does_not_sync_either(gpu, targets_device):
    heads, targets = inputs(gpu)
    targets = targets.to(targets_device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        total = yc.reference.YoloLoss(SPEC)(heads, targets).total + yc.reference.decode(heads, SPEC).mean()
        torch.autograd.grad(total, heads)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert total.isfinite()


def test_second_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    heads, _ = inputs(gpu)
    rows = yc.decode([head.to("cuda:1") for head in heads], SPEC)
    assert torch.cuda.current_device() == 0
    torch.testing.assert_close(rows.to(gpu), yc.decode(heads, SPEC))


def test_autocast_with_grad_scaler(real_device):
    spec = yc.HeadSpec([[(9, 9)]], [8], 2)
    model = nn.Conv2d(3, 7, 8, stride=8).to(real_device)
    optimizer, scaler = (
        torch.optim.SGD(model.parameters(), 1e-3),
        torch.amp.GradScaler(real_device.type, init_scale=64.0),
    )
    images, targets = torch.rand(2, 3, 16, 16, device=real_device), make_targets(spec, 3, 2, real_device)
    for poison, steps in ((0.0, True), (torch.nan, False)):
        before = model.weight.clone()
        optimizer.zero_grad()
        with torch.autocast(real_device.type, torch.float16):
            loss = yc.YoloLoss(spec)([model(images + poison)], targets)
        assert loss.total.dtype == torch.float32
        scaler.scale(loss.total).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model.weight, before) != steps


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(real_device, mode):
    compute, (heads, targets) = everything(real_device), inputs(real_device)
    with mode():
        total, _ = compute([head.clone() for head in heads], targets.clone())
    assert not total.requires_grad
    assert total == compute(heads, targets)[0]


def test_calls_from_several_threads(real_device):
    compute, work = everything(real_device), [inputs(real_device) for _ in range(24)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda arguments: step(compute, *arguments), work))
    torch.testing.assert_close(results, [step(compute, *arguments) for arguments in work], rtol=0, atol=0)


def test_thread_count_does_not_change_the_bits():
    compute, arguments = everything("cpu"), inputs("cpu", 4, 50, size=(256, 256))
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append((tuple(yc.YoloLoss(SPEC)(*arguments)), step(compute, *arguments)[1:]))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_pickle_and_deepcopy(duplicate):
    arguments = inputs("cpu")
    for criterion in (yc.YoloLoss(SPEC, box_loss="ciou"), yc.compat.yolov5.ComputeLoss(yolov5_model(SPEC))):
        assert criterion(*arguments)[0] == duplicate(criterion)(*arguments)[0]
    assert {SPEC: "found"}[duplicate(SPEC)] == "found"


def test_backward_twice_and_scaling_in_place(real_device):
    heads, targets = inputs(real_device)
    for total in (yc.YoloLoss(SPEC)(heads, targets).total, everything(real_device)(heads, targets)[0]):
        first = torch.autograd.grad(total, heads, retain_graph=True)
        total *= 2
        torch.testing.assert_close(torch.autograd.grad(total, heads), [2 * grad for grad in first], rtol=0, atol=0)


def test_each_part_is_differentiable_alone(real_device):
    heads, targets = inputs(real_device)
    for ours, theirs in zip(
        yc.YoloLoss(SPEC)(heads, targets), yc.reference.YoloLoss(SPEC)(heads, targets), strict=True
    ):
        grads = [torch.autograd.grad(part, heads, retain_graph=True) for part in (ours, theirs)]
        torch.testing.assert_close(*grads)


def test_double_backward_is_refused(real_device):
    heads, targets = inputs(real_device)
    outputs = (
        yc.YoloLoss(SPEC)(heads, targets).total,
        yc.decode(heads, SPEC).sum(),
        batch_norm_act(heads[0], nn.BatchNorm2d(24).to(real_device), 0.1).sum(),
    )
    for output in outputs:
        (grad,) = torch.autograd.grad(output, heads[0], create_graph=True)
        with pytest.raises(RuntimeError, match="double backward"):
            (grad.square().sum() + heads[0].sum()).backward()


def test_changing_an_input_before_backward_is_refused():
    heads, targets = inputs("cpu")
    loss = yc.YoloLoss(SPEC)(heads, targets)
    heads[1].detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.total.backward()
