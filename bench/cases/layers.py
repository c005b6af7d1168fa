"""The fused norm and activation."""

import torch
from torch.nn.functional import leaky_relu, mish, silu

from bench.case import (
    COMPILED,
    DEVICE,
    EAGER,
    FLOOR,
    HALF,
    LARGE_BATCH,
    OURS,
    Work,
    compiled,
    copy_of,
    group,
    rotation,
)
from yolo_cuda.ops.norm_act import batch_norm_act, bias_act_

STOCK_ACTIVATIONS = {"leaky": lambda x: leaky_relu(x, 0.1), "silu": silu, "mish": mish}


def activations(batch, channels, size, grad):
    shape = (batch, size, size, channels)
    return rotation(
        lambda: tuple(torch.randn(shape).to(DEVICE, HALF).permute(0, 3, 1, 2).requires_grad_(grad) for _ in "xr")
    )


def norm_act(batch, channels, size, activation="leaky"):
    inputs, norm = activations(batch, channels, size, grad=True), torch.nn.BatchNorm2d(channels).to(DEVICE)

    def timed(layer):
        def step(x, residual):
            output = layer(x, residual)
            torch.autograd.grad(output, [x, *norm.parameters()], residual.detach())
            return output.detach()

        return step

    def stock(x, residual):
        return STOCK_ACTIVATIONS[activation](norm(x)) + residual

    moved = 9 * inputs[0][0].nbytes
    contenders = {
        OURS: lambda: timed(lambda x, residual: batch_norm_act(x, norm, 0.1, residual, activation)),
        EAGER: lambda: timed(stock),
        COMPILED: lambda: timed(compiled(stock)),
        FLOOR: lambda: copy_of(moved),
    }
    return Work(inputs, contenders, tolerance=4e-2, moved_bytes=moved, capturable=(OURS, EAGER, COMPILED, FLOOR))


def bias_act(batch, channels, size):
    inputs, bias = activations(batch, channels, size, grad=False), torch.randn(channels).to(DEVICE, HALF)
    contenders = {
        OURS: lambda: lambda x, residual: bias_act_(x, bias, 0.1, residual),
        EAGER: lambda: lambda x, residual: leaky_relu(x.add_(bias[:, None, None]), 0.1, inplace=True).add_(residual),
    }
    return Work(
        inputs, contenders, incomparable=(EAGER,), moved_bytes=3 * inputs[0][0].nbytes, capturable=(OURS, EAGER)
    )


def cases():
    layers = [
        {"batch": LARGE_BATCH, "channels": channels, "size": size}
        for channels, size in ((32, 208), (1024, 13), (256, 52))
    ]
    tiny = {"batch": 2, "channels": 8, "size": 2}  # only the host's time is left
    others = [*layers[:2], layers[2] | {"activation": "mish"}, tiny]
    yield from group("batch norm + activation + add", norm_act, (EAGER, COMPILED, FLOOR), layers[2:], others)
    yield from group("batch norm + activation + add", norm_act, (EAGER, COMPILED), [layers[2] | {"activation": "silu"}])
    yield from group("bias + leaky + add", bias_act, (EAGER,), layers[2:], layers[:2])
