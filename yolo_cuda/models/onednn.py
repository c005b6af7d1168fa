"""Folded convolutions for inference on the CPU, through the oneDNN operators that torch.compile uses.

A stock convolution rearranges its weights on every call, and leaves the activation to a second pass.
"""

import torch
from torch import Tensor, nn

from yolo_cuda.models.blocks import ConvBlock
from yolo_cuda.models.layers import SLOPES
from yolo_cuda.models.network import Network
from yolo_cuda.utils.torch_internals import onednn_runs_bfloat16, pack_weight, packed_convolution

_FUSED_ACTIVATIONS = {"leaky": ("leaky_relu", [SLOPES["leaky"]], ""), "relu": ("relu", [], "")}


class PackedConv(nn.Module):
    def __init__(self, network: Network, index: int) -> None:
        super().__init__()
        block, activation = network.conv_block(index), network.architecture.convs[index].activation
        conv = block.conv
        self.geometry = (conv.padding, conv.stride, conv.dilation, conv.groups)
        self.weight = pack_weight(conv.weight, self.geometry, [1, *network.architecture.shapes[index - 1][:3]])
        self.bias = conv.bias
        self.fused = _FUSED_ACTIVATIONS.get(activation, ("none", [], ""))
        self.activation = nn.Identity() if activation in _FUSED_ACTIVATIONS else block.activation

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.activation(packed_convolution(x, self.weight, self.bias, self.geometry, self.fused))
        return x if residual is None else x.add_(residual)


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and onednn_runs_bfloat16())


def pack_convolutions(folded: Network) -> None:
    """After this the network can only run: it cannot be trained, moved, copied or saved."""
    for index, block in enumerate(folded.blocks):
        if isinstance(block, ConvBlock):
            folded.blocks[index] = PackedConv(folded, index)
