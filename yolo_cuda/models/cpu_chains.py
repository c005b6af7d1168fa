"""Runs stretches of a folded float32 network on CPU kernels of our own, each stretch in one call.

A call into oneDNN costs 25 µs, which is more than most layers of a small network take, and it computes a 3 x 3
convolution with 2.25 times the multiplications that Winograd's method needs.
"""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yolo_cuda.models.layers import Conv, MaxPool
from yolo_cuda.models.network import Network
from yolo_cuda.models.plan import Step, with_releases
from yolo_cuda.ops import native

MIN_WINOGRAD_INPUTS = 16  # with fewer channels, the transforms cost more than they save


class ChainBlock(nn.Module):
    """Steps of which each reads the one before it, and perhaps adds the input of an earlier one."""

    def __init__(self, steps: Sequence[Step], layers: Sequence[Any]) -> None:
        super().__init__()
        inputs = [step.inputs[0] for step in steps]
        residuals = [inputs.index(step.inputs[1]) if step.inputs[1:] else None for step in steps]
        self._chain = native.lib.LayerChain(layers, residuals)

    def forward(self, x: Tensor) -> Tensor:
        shape = (len(x), *self._chain.output_shape(*x.shape[2:]))
        output = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
        self._chain.run(torch.get_num_threads(), x.contiguous(memory_format=torch.channels_last), output)
        return output


def can_chain(device: torch.device, dtype: torch.dtype) -> bool:
    """The kernels run anywhere, but only with wide vectors are they known to be the faster way."""
    has_wide_vectors = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return device.type == "cpu" and dtype == torch.float32 and has_wide_vectors


def chain_layers(folded: Network) -> None:
    """After this the network can only run: it cannot be trained, moved, copied or saved."""
    layers = {step.block: layer for step in folded.steps if (layer := _native_layer(folded, step.block))}
    steps: list[Step] = []
    for chain, is_native in _chains(folded.steps, layers.keys()):
        if not is_native:
            steps += chain
            continue
        for step in chain:
            folded.blocks[step.block] = nn.Identity()
        folded.blocks[chain[0].block] = ChainBlock(chain, [layers[step.block] for step in chain])
        steps.append(Step(chain[0].block, chain[0].inputs[:1], chain[-1].output))
    folded.steps = with_releases(steps)


def _chains(steps: Sequence[Step], native_blocks: Collection[int]) -> Iterator[tuple[Sequence[Step], bool]]:
    """Cuts the steps into the longest native chains that have one input and one output, and single other steps."""
    last_reader = {source: position for position, step in enumerate(steps) for source in step.inputs}
    start = 0
    while start < len(steps):
        values, end, needed_until = [steps[start].inputs[0]], start, start
        for position, step in enumerate(steps[start:], start):
            if step.block not in native_blocks or step.inputs[0] != values[-1] or step.inputs[-1] not in values:
                break
            if needed_until <= position:
                end = position + 1
            values.append(step.output)
            needed_until = max(needed_until, last_reader.get(step.output, position))
        yield steps[start : max(end, start + 1)], end > start
        start = max(end, start + 1)


def _native_layer(folded: Network, index: int) -> Any:
    """None where there is no kernel for the layer."""
    lib, layer, shapes = native.lib, folded.architecture.layers[index], folded.architecture.shapes
    if shapes[index].channels < lib.min_inference_channels:
        return None
    if isinstance(layer, MaxPool):
        return lib.InferenceLayer.max_pool(shapes[index].channels, lib.Window(layer.size, layer.stride, layer.padding))
    if not isinstance(layer, Conv) or not (fused := folded.conv_block(index).fused):
        return None
    (activation, slope), conv = fused, folded.conv_block(index).conv
    if activation == "leaky":
        return _native_conv(layer, conv, slope)
    linear = _native_conv(layer, conv, slope=1)
    return linear and linear.with_activation(activation)


def _native_conv(layer: Conv, conv: nn.Conv2d, slope: float) -> Any:
    def parameters(weight: Tensor = conv.weight) -> Any:
        return native.lib.Convolution(weight.contiguous(memory_format=torch.channels_last), conv.bias, slope)

    kernels, window = native.lib.InferenceLayer, native.lib.Window(layer.size, layer.stride, 2 * layer.padding)
    geometry = (layer.size, layer.stride, layer.padding)
    if layer.groups > 1:
        is_depthwise = layer.groups == layer.filters == conv.in_channels
        return kernels.depthwise_conv(parameters(), window) if is_depthwise else None
    if geometry == (1, 1, 0):
        return kernels.pointwise_conv(parameters())
    if conv.in_channels < MIN_WINOGRAD_INPUTS:
        return kernels.direct_conv(parameters(conv.weight.mT), window)
    return kernels.winograd_conv(parameters()) if geometry == (3, 1, 1) else None
