"""The anchor-based losses, their adapters, and decode."""

from functools import partial

import torch

import yolo_cuda as yc
from bench.case import (
    COMPILED,
    DEVICE,
    EAGER,
    FLOOR,
    LARGE_BATCH,
    ON_GPU,
    OURS,
    USUAL_DTYPE,
    YOLOV5,
    Work,
    around,
    compiled,
    copy_of,
    group,
    height_and_width,
    rotation,
)
from tests import peers
from tests.cases import make_heads, make_targets, pytorchyolo_model, yolov5_model
from yolo_cuda.compat import pytorchyolo, yolov5


def loss_inputs(batch, size=416, classes=80, boxes=8, dtype=USUAL_DTYPE, layout="nchw"):
    spec = yc.HeadSpec.yolov3(classes)

    def make():
        targets = make_targets(spec, batch * boxes, batch)
        targets[:, 0] = torch.arange(batch).repeat_interleave(boxes)
        return make_heads(spec, batch, height_and_width(size), DEVICE, dtype, layout, grad=True), targets.to(DEVICE)

    return spec, rotation(make)


def with_backward(criterion):
    def step(heads, targets):
        result = criterion(heads, targets)
        torch.autograd.grad(result[0], heads)
        return result

    return step


def box_and_class_parts(result):
    """Where targets share an anchor, the originals' objectness is defined only on one CPU thread."""
    return result[1][[0, 2]]


def loss_work(inputs, contenders, summarise, **settings):
    def zeroing():
        grads = [torch.empty_like(head) for head in inputs[0][0]]
        return lambda *_: [grad.zero_() for grad in grads]

    moved = sum(head.nbytes for head in inputs[0][0])
    return Work(inputs, contenders | {FLOOR: zeroing}, summarise, moved_bytes=moved, **settings)


def loss(**shape):
    spec, inputs = loss_inputs(**shape)

    def original():
        """Another recipe, on views in the layout that it needs."""
        criterion, channels = peers.load("yolov5").ComputeLoss(yolov5_model(spec, DEVICE)), 5 + spec.num_classes
        view = lambda head: head if head.dim() == 5 else head.unflatten(1, (3, channels)).permute(0, 1, 3, 4, 2)  # noqa: E731
        return with_backward(lambda heads, targets: criterion([view(head) for head in heads], targets))

    contenders = {
        OURS: lambda: with_backward(yc.YoloLoss(spec)),
        EAGER: lambda: with_backward(yc.reference.YoloLoss(spec)),
        COMPILED: lambda: with_backward(compiled(yc.reference.YoloLoss(spec))),
        YOLOV5: original,
    }
    return loss_work(
        inputs,
        contenders,
        lambda loss: torch.stack(loss).detach(),
        incomparable=(FLOOR, YOLOV5),
        capturable=(OURS, COMPILED, FLOOR),
    )


def yolov5_loss(**shape):
    spec, inputs = loss_inputs(layout="5d", dtype=torch.float32, **shape)
    contenders = {
        OURS: lambda: with_backward(yolov5.ComputeLoss(yolov5_model(spec, DEVICE))),
        YOLOV5: lambda: with_backward(peers.load("yolov5").ComputeLoss(yolov5_model(spec, DEVICE))),
    }
    return loss_work(inputs, contenders, box_and_class_parts, capturable=(OURS, FLOOR))


def pytorchyolo_loss(**shape):
    spec, inputs = loss_inputs(layout="5d", dtype=torch.float32, **shape)
    model = pytorchyolo_model(spec, DEVICE)
    contenders = {
        OURS: lambda: with_backward(partial(pytorchyolo.compute_loss, model=model)),
        "pytorchyolo": lambda: with_backward(partial(peers.load("pytorchyolo").compute_loss, model=model)),
    }
    return loss_work(inputs, contenders, box_and_class_parts)


def decode(batch, size=416, classes=80, dtype=USUAL_DTYPE, layout="nchw", backward=False):
    spec = yc.HeadSpec.yolov3(classes)
    inputs = rotation(lambda: (make_heads(spec, batch, height_and_width(size), DEVICE, dtype, layout, grad=backward),))
    upstream = torch.randn_like(yc.decode(inputs[0][0], spec))

    def timed(function):
        if backward:
            return lambda heads: torch.autograd.grad(function(heads, spec), heads, upstream)[0]
        return lambda heads: function(heads, spec)

    head_bytes = sum(head.nbytes for head in inputs[0][0])
    moved = 3 * head_bytes + 2 * upstream.nbytes if backward else head_bytes + upstream.nbytes
    contenders = {
        OURS: lambda: timed(yc.decode),
        EAGER: lambda: timed(yc.reference.decode),
        COMPILED: lambda: timed(compiled(yc.reference.decode)),
        FLOOR: lambda: copy_of(moved),
    }
    return Work(
        inputs, contenders, moved_bytes=moved, capturable=(OURS, COMPILED, FLOOR), tolerance=1e-2 if backward else 1e-4
    )


def cases():
    usual, crowds = {"batch": LARGE_BATCH}, [{"batch": 2, "boxes": count} for count in (0, 100, 1000)]
    batches = [{"batch": 1}, usual]
    yield from group(
        "loss",
        loss,
        (EAGER, COMPILED, YOLOV5, FLOOR),
        batches,
        [{"batch": 128 if ON_GPU else 32}, *around(usual), *crowds],
    )
    yield from group("yolov5 ComputeLoss", yolov5_loss, (YOLOV5, FLOOR), batches, [*crowds, usual | {"classes": 1}])
    yield from group(
        "pytorchyolo compute_loss", pytorchyolo_loss, ("pytorchyolo", FLOOR), [usual], [{"batch": 1}, crowds[-1]]
    )
    many = {"batch": 32}
    yield from group(
        "decode",
        decode,
        (EAGER, COMPILED, FLOOR),
        [{"batch": 1}, many],
        [*around(many if ON_GPU else usual), usual | {"backward": True}],
    )
