"""The one module that runs every architecture."""

import math
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.models.architecture import Anchors, Architecture, Resize, Size
from yolo_cuda.models.blocks import ConvBlock, make_block, runs_fused
from yolo_cuda.models.builtin import builtin_architecture
from yolo_cuda.models.casting import ConvParameters, can_cast, cast_parameters, group_convolutions
from yolo_cuda.models.layers import LUMA, Conv, Dropout, Layer, inputs_of
from yolo_cuda.models.plan import plan_steps
from yolo_cuda.utils.errors import InputError

# Nearly all anchors are background. Starting there keeps them from swamping the first training steps.
OBJECTNESS_PRIOR = 0.01


class Network(nn.Module):
    """Maps RGB images in [0, 1], `[B, 3, H, W]`, to raw heads, in train and eval mode alike.

    `blocks[i]` runs layer `i` of the architecture. `metadata` is JSON data that checkpoints and exports carry along.
    """

    def __init__(self, architecture: Architecture, names: Sequence[str] | None = None) -> None:
        super().__init__()
        self.architecture = architecture
        self.names = [str(label) for label in range(architecture.num_classes)] if names is None else names
        self.metadata: dict[str, Any] = {}
        self.blocks = nn.ModuleList(
            make_block(layer, [architecture.shapes[source].channels for source in inputs_of(layer, index)])
            for index, layer in enumerate(architecture.layers)
        )
        self.steps = plan_steps(architecture)
        self._cast_groups = group_convolutions(architecture)
        self._heads = tuple(architecture.heads)
        self._size_step = architecture.size_step
        self._initialize_heads()

    @torch.no_grad()
    def _initialize_heads(self) -> None:
        """Starts each prediction near its anchor, objectness at its prior, and each of C classes at 1 / C."""
        classes = self.architecture.num_classes
        for conv in self.head_convs():
            if conv.weight.is_meta:  # arithmetic on the meta device imports torch's compiler, which takes a second
                return
            conv.weight.mul_(0.1)
            if conv.bias is not None:
                bias = conv.bias.view(-1, 5 + classes)
                bias[:, :4], bias[:, 4], bias[:, 5:] = 0, _logit(OBJECTNESS_PRIOR), _logit(min(1 / classes, 0.99))

    @staticmethod
    def from_state(architecture: Architecture, state: Mapping[str, Tensor], names: Sequence[str] | None) -> "Network":
        """A network in eval mode that takes over the given tensors, without drawing random weights first."""
        with torch.device("meta"):
            network = Network(architecture, names)
        network.load_state_dict(state, assign=True)
        return network.eval()

    @property
    def spec(self) -> HeadSpec:
        return self.architecture.spec

    @property
    def names(self) -> list[str]:
        """One name for each class."""
        return self._names

    @names.setter
    def names(self, names: Sequence[str]) -> None:
        if isinstance(names, str | Mapping) or not all(isinstance(name, str) for name in names):
            raise InputError("names must be a list of strings")
        if len(names) != self.architecture.num_classes:
            raise InputError(f"there are {len(names)} names for {self.architecture.num_classes} classes")
        self._names = list(names)

    @property
    def input_size(self) -> tuple[int, int]:
        """The (H, W) that photos are fitted to. The network itself takes any multiple of its largest stride."""
        return self.architecture.input_size

    @input_size.setter
    def input_size(self, size: Size) -> None:
        self.architecture = self.architecture.adapted(size=size)

    @property
    def resize(self) -> Resize:
        """How photos are fitted to the input size: "letterbox" or "stretch"."""
        return self.architecture.resize

    @resize.setter
    def resize(self, resize: str) -> None:
        self.architecture = self.architecture.adapted(resize=resize)

    def conv_block(self, index: int) -> ConvBlock:
        return cast(ConvBlock, self.blocks[index])

    def head_convs(self) -> list[nn.Conv2d]:
        """The last convolution of each head."""
        return [self.conv_block(index - 1).conv for index in self._heads]

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        if not torch.jit.is_tracing():
            self._check_images(images)
        if self.architecture.channels == 1:
            images = cast(Tensor, sum(weight * images[:, band : band + 1] for band, weight in enumerate(LUMA)))
        return self._run_layers(images.contiguous(memory_format=torch.channels_last) if runs_fused(images) else images)

    def _run_layers(self, images: Tensor) -> tuple[Tensor, ...]:
        outputs = {-1: images}
        blocks = list(self.blocks)  # indexing a ModuleList is slow, and one image on a GPU waits for the host
        device_type = images.device.type
        casts = runs_fused(images) and torch.is_grad_enabled() and torch.is_autocast_enabled(device_type)
        parameters: dict[int, ConvParameters] = {}
        for step in self.steps:
            # Not all at the start: autograd runs what was recorded first last.
            if casts and (group := self._cast_groups.get(step.block)):
                parameters = _cast_group(blocks, group, torch.get_autocast_dtype(device_type))
            block, inputs = blocks[step.block], [outputs[source] for source in step.inputs]
            outputs[step.output] = (
                block(*inputs, cast=parameters[step.block]) if step.block in parameters else block(*inputs)
            )
            del inputs
            for source in step.release:
                del outputs[source]
        return tuple(outputs[index] for index in self._heads)

    def _check_images(self, images: Tensor) -> None:
        if images.ndim != 4 or images.shape[1] != 3 or not images.is_floating_point():
            raise ValueError(f"images must be floating point [B, 3, H, W], got {images.dtype} {list(images.shape)}")
        if images.shape[2] % self._size_step or images.shape[3] % self._size_step:
            raise ValueError(
                f"images must have sides that are multiples of {self._size_step}, got {list(images.shape)}"
            )

    @torch.no_grad()
    def folded(self) -> "Network":
        """A float32 copy for inference, with each batch norm folded into its convolution."""
        state = {}
        for index in self.architecture.convs:
            state[f"blocks.{index}.conv.weight"], state[f"blocks.{index}.conv.bias"] = _fold(self.conv_block(index))
        architecture = replace(self.architecture, layers=tuple(map(_for_inference, self.architecture.layers)))
        folded = Network.from_state(architecture, state, self.names)
        folded.metadata = deepcopy(self.metadata)
        return folded.requires_grad_(False)


def _cast_group(blocks: list[nn.Module], group: list[int], dtype: torch.dtype) -> dict[int, ConvParameters]:
    convs = {index: block.conv for index in group if type(block := blocks[index]) is ConvBlock and can_cast(block.conv)}
    return dict(zip(convs, cast_parameters(list(convs.values()), dtype), strict=True))


def _logit(probability: float) -> float:
    return math.log(probability / (1 - probability))


def _for_inference(layer: Layer) -> Layer:
    if isinstance(layer, Conv):
        return replace(layer, batch_norm=False)
    return Dropout(0) if isinstance(layer, Dropout) else layer


def _fold(block: ConvBlock) -> tuple[Tensor, Tensor]:
    conv, norm = block.conv, block.norm
    if norm is None:
        return conv.weight.to(torch.float32, copy=True), cast(Tensor, conv.bias).to(torch.float32, copy=True)
    mean, variance = cast(Tensor, norm.running_mean).float(), cast(Tensor, norm.running_var).float()
    scale = norm.weight.float() * torch.rsqrt(variance + norm.eps)
    return conv.weight.float() * scale.view(-1, 1, 1, 1), norm.bias.float() - mean * scale


class YOLOv3(Network):
    """YOLOv3 with random weights. `variant` is "yolov3", "tiny" or "spp".

    `anchors` holds one list of (w, h) for each head, stride 32 first, or one flat list as from `kmeans_anchors`.
    """

    def __init__(
        self,
        num_classes: int = 80,
        variant: str = "yolov3",
        anchors: Anchors | None = None,
        names: Sequence[str] | None = None,
        input_size: Size = 416,
    ) -> None:
        super().__init__(builtin_architecture(variant).adapted(num_classes, anchors, input_size), names)
