"""Runs every kernel, forward and backward, against its pure-PyTorch twin. `info` and `demo` both use it."""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from yolo_cuda import ops, reference
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.compat.pytorchyolo import RECIPE
from yolo_cuda.ops.loss import ratio_loss
from yolo_cuda.ops.norm_act import batch_norm_act, bias_act_
from yolo_cuda.ops.postprocessing import select_rows

_SECONDS_OF_TIMING = 0.1
_STOCK_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "leaky": partial(F.leaky_relu, negative_slope=0.1),
    "silu": F.silu,
}

Operation = Callable[[Any], Sequence[Tensor]]  # takes the kernels or their twins


class KernelCheck(NamedTuple):
    name: str
    fault: str | None


def check_kernels(device: torch.device, batch: int = 1, side: int = 96) -> list[KernelCheck]:
    """Compares the kernels on `device` with the twins on the CPU, for `batch` images of `side` pixels."""
    on_host = dict(_operations(torch.device("cpu"), batch, side))
    return [KernelCheck(name, _fault(each, on_host[name])) for name, each in _operations(device, batch, side)]


def time_kernels(device: torch.device, batch: int, side: int) -> dict[str, tuple[float, float]]:
    """The milliseconds of each kernel and of its twin, both on `device`."""
    return {
        name: (_time(partial(each, _kernels()), device), _time(partial(each, _twins()), device))
        for name, each in _operations(device, batch, side)
    }


def _fault(on_device: Operation, on_host: Operation) -> str | None:
    try:
        results = [result.cpu() for result in on_device(_kernels())]
    except RuntimeError as error:
        return f"does not run: {' '.join(str(error).split())}"
    for ours, exact in zip(results, on_host(_twins(exact=True)), strict=True):
        # One rounding to the result's own type, on top of float32's error.
        rtol = 1e-4 + torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        if ours.shape != exact.shape or not torch.allclose(ours.double(), exact.double(), rtol, 1e-5):
            return "differs from the reference"
    return None


def _time(call: Callable[[], object], device: torch.device) -> float:
    """The median of at least three calls, in milliseconds."""
    times: list[float] = []
    while len(times) < 3 or sum(times) < _SECONDS_OF_TIMING:
        began = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - began)
    return 1000 * sorted(times)[len(times) // 2]


def _kernels() -> SimpleNamespace:
    def best_scores(rows: Tensor) -> Tensor:
        detections, _, counts = select_rows(rows, rows.shape[2] - 5, 0.25, 0.45, None)
        return torch.cat([detections[image, :count, 4] for image, count in enumerate(counts.tolist())])

    others = {
        "ratio_loss": ratio_loss,
        "best_scores": best_scores,
        "batch_norm_act": batch_norm_act,
        "bias_act_": bias_act_,
    }
    return SimpleNamespace(**vars(ops) | others)


def _twins(exact: bool = False) -> SimpleNamespace:
    def best_scores(rows: Tensor) -> Tensor:
        found = reference.suppression.select(rows, 0.25, 0.45, 300, False, False, None)
        return torch.cat([detections[:, 4] for detections in found.to_list()])

    def batch_norm_act(x: Tensor, norm: nn.BatchNorm2d, residual: Tensor, activation: str) -> Tensor:
        if exact:  # torch's own float32 variance is off by 1e-4 over ten thousand pixels
            x, norm = x.double(), norm.double()
        return _STOCK_ACTIVATIONS[activation](norm(x)) + residual

    def bias_act_(x: Tensor, bias: Tensor) -> Tensor:
        return _STOCK_ACTIVATIONS["leaky"](x + bias[:, None, None])

    others = {"best_scores": best_scores, "batch_norm_act": batch_norm_act, "bias_act_": bias_act_}
    return SimpleNamespace(**vars(reference) | others)


def _operations(device: torch.device, batch: int, side: int) -> Iterator[tuple[str, Operation]]:
    """The same inputs on every device."""
    generator = torch.Generator().manual_seed(0)

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator).to(device)

    yield from _head_operations(uniform, batch, side)
    yield from _box_operations(uniform)
    yield from _layer_operations(uniform, batch, side)


def _with_gradients(function: Callable[..., Tensor], *inputs: Tensor) -> list[Tensor]:
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    return [result.detach(), *torch.autograd.grad(result, leaves, torch.ones_like(result))]


def _head_operations(uniform: Callable[..., Tensor], batch: int, side: int) -> Iterator[tuple[str, Operation]]:
    spec = HeadSpec.yolov3()
    heads = [4 * uniform(batch, 255, side // int(stride), side // int(stride)) - 2 for stride in spec.strides]
    for head in heads:  # few objects, as in a photo
        head[:, 4::85] = torch.where(uniform(*head[:, 4::85].shape) < 0.01, head[:, 4::85] + 1, -6)
    targets = uniform(8 * batch, 6) * heads[0].new_tensor([batch, 80, 1, 1, 0.5, 0.5])
    targets[:, :2].floor_()
    halves, rows, anchors = [head.half() for head in heads], reference.decode(heads, spec), 1 + 3 * uniform(3, 3, 2)
    cells = rows.shape[1] // 3
    distances, scores = 4 * uniform(batch, 64, cells), 4 * uniform(batch, 80, cells) - 6

    def differentiated(function: Callable[..., Tensor], inputs: Sequence[Tensor] = heads) -> Operation:
        return lambda library: _with_gradients(lambda *leaves: function(library, leaves), *inputs)

    yield "decode and gradient", differentiated(lambda library, heads: library.decode(heads, spec))
    yield "decode, float16", lambda library: [library.decode(halves, spec)]
    yield "YoloLoss and gradient", differentiated(lambda library, heads: library.YoloLoss(spec)(heads, targets).total)
    yield (
        "ratio loss and gradient",
        differentiated(lambda library, heads: library.ratio_loss(heads, targets, anchors, 80, RECIPE)[0]),
    )
    yield (
        "TaskAlignedLoss and gradient",
        differentiated(
            lambda library, both: library.TaskAlignedLoss()(*both, targets, (side, side)).total, (distances, scores)
        ),
    )
    # Near-equal scores may change places, and their boxes with them.
    yield "postprocess", lambda library: [library.postprocess(heads, spec).scores]
    yield "non_max_suppression", lambda library: [library.best_scores(rows)]


def _box_operations(uniform: Callable[..., Tensor]) -> Iterator[tuple[str, Operation]]:
    count = 1500  # more than one block takes
    corners, sides, scores = 200 * uniform(count, 2), 40 + 60 * uniform(count, 2), uniform(count)
    boxes, rotated = torch.cat([corners, corners + sides], 1), torch.cat([corners, sides, 3 * uniform(count, 1)], 1)
    labels = (3 * uniform(count)).long()
    yield "nms, 1,000 boxes", lambda library: [library.nms(boxes[:1000], scores[:1000], 0.5)]
    yield f"batched_nms, {count:,} boxes", lambda library: [library.batched_nms(boxes, scores, labels, 0.5)]
    yield f"DIoU nms, {count:,} boxes", lambda library: [library.nms(boxes, scores, 0.3, diou_beta=0.6)]
    yield f"nms_rotated, {count:,} boxes", lambda library: [library.nms_rotated(rotated, scores, 0.7)]


def _layer_operations(uniform: Callable[..., Tensor], batch: int, side: int) -> Iterator[tuple[str, Operation]]:
    # Few distinct values, so that none lies on the leaky ReLU's kink, where one rounding changes the gradient.
    x, residual = ((16 * uniform(batch, side // 8, side // 8, 128)).round().permute(0, 3, 1, 2) / 4 for _ in range(2))
    bias = uniform(128) - 2

    def layer(library: Any, activation: str, dtype: torch.dtype, training: bool = True) -> list[Tensor]:
        norm = nn.BatchNorm2d(128, device=x.device).train(training)
        apply = partial(library.batch_norm_act, norm=norm, residual=residual.to(dtype), activation=activation)
        return [*_with_gradients(apply, x.to(dtype)), *norm.buffers()]

    yield "batch norm + leaky and gradient", partial(layer, activation="leaky", dtype=torch.float32)
    yield "batch norm + SiLU and gradient, bfloat16", partial(layer, activation="silu", dtype=torch.bfloat16)
    yield "frozen norm + SiLU and gradient", partial(layer, activation="silu", dtype=torch.float32, training=False)
    yield "bias + leaky, float16", lambda library: [library.bias_act_(x.half(), bias)]
