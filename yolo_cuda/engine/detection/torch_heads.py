"""Heads from PyTorch: our networks, and any other module with a `HeadSpec`."""

import copy
import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

import torch
from torch import Tensor, nn

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.engine.detection.head_source import HeadSource, ModelInfo, as_input
from yolo_cuda.models import Network
from yolo_cuda.models.architecture import Size, check_size
from yolo_cuda.models.cpu_chains import can_chain, chain_layers
from yolo_cuda.models.onednn import can_pack, pack_convolutions
from yolo_cuda.utils.device import exact_float32
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.weights.metadata import current_metadata
from yolo_cuda.weights.names import given_names

DEFAULT_SIZE = 416


def describe_model(
    model: nn.Module,
    spec: HeadSpec | None = None,
    names: PathLike | Sequence[str] | None = None,
    size: Size | None = None,
) -> ModelInfo:
    """Says what a module's heads mean.

    Args:
        model: One of our networks, or any module that maps RGB images in [0, 1] to raw heads.
        spec: The heads of such a module. The default is its attribute `spec`.
        names: Its classes. The default is its attribute `names`, or else numbers.
        size: The input size. The default is the attribute `input_size`, or else 416.
    """
    if isinstance(model, Network):
        if spec is not None or names is not None:
            raise InputError("a yolo_cuda network has its own spec and names, and `model.names` can be set")
        layout = model.architecture.adapted(size=size)
        geometry = (layout.input_size, layout.size_step, layout.resize)
        return ModelInfo(layout.spec, list(model.names), *geometry, layout.diou_beta, current_metadata(model))
    spec = getattr(model, "spec", None) if spec is None else spec
    if not isinstance(spec, HeadSpec):
        raise TypeError(
            f"a {type(model).__name__} needs spec=HeadSpec(...); if it wraps a yolo_cuda network, unwrap it"
        )
    names = getattr(model, "names", [*map(str, range(spec.num_classes))]) if names is None else names
    step = math.lcm(*(Fraction(stride).numerator for stride in spec.strides))
    input_size = check_size(getattr(model, "input_size", DEFAULT_SIZE) if size is None else size, step)
    return ModelInfo(spec, given_names(names, spec.num_classes), input_size, step)


class NetworkHeads(HeadSource):
    """Runs one of our networks. It takes over `folded`, the result of `Network.folded`."""

    def __init__(self, folded: Network, info: ModelInfo, device: torch.device, dtype: torch.dtype) -> None:
        self.info, self.device, self.dtype = info, device, dtype
        self._network = folded
        self._float32_state = folded.state_dict() if dtype == torch.float16 else {}
        folded.input_size = info.input_size
        folded.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if can_chain(device, dtype):
            chain_layers(folded)
        if can_pack(device, dtype):
            pack_convolutions(folded)

    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        with torch.autocast(self.device.type, enabled=False), exact_float32():
            return self._network(as_input(images, self.dtype, torch.channels_last))

    def in_float32(self) -> HeadSource:
        return self._float32

    @cached_property
    def _float32(self) -> HeadSource:
        folded = Network.from_state(self._network.architecture, self._float32_state, None).requires_grad_(False)
        return NetworkHeads(folded, self.info, self.device, torch.float32)


class ModuleHeads(HeadSource):
    """Runs a copy of a user's module. It keeps its layout and is lowered only by autocast, so any code works."""

    def __init__(self, module: nn.Module, info: ModelInfo, device: torch.device, dtype: torch.dtype) -> None:
        self.info, self.device, self.dtype = info, device, dtype
        self._module = copy.deepcopy(module).to(device, torch.float32).eval()

    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        is_lowered = self.dtype != torch.float32
        with torch.autocast(self.device.type, self.dtype if is_lowered else None, is_lowered), exact_float32():
            output = self._module(as_input(images, torch.float32, torch.contiguous_format))
        heads = [output] if isinstance(output, Tensor) else output
        self._check_grids(heads, images)
        return [head.to(self.dtype) for head in heads]

    def in_float32(self) -> HeadSource:
        twin = copy.copy(self)
        twin.dtype = torch.float32
        return twin

    def _check_grids(self, heads: Sequence[Tensor], images: Tensor) -> None:
        """With a wrong stride or order in the spec, all else would work, and the boxes would lie in the wrong place."""
        if not isinstance(heads, Sequence) or not all(isinstance(head, Tensor) and head.ndim >= 4 for head in heads):
            raise InputError(
                "in eval mode the module must return its raw heads: a list of [B, A*(5+C), gh, gw] tensors"
            )
        grids, (height, width) = [tuple(head.shape[2:4]) for head in heads], images.shape[2:]
        if grids != [(height / stride, width / stride) for stride in self.info.spec.strides]:
            strides = list(self.info.spec.strides)
            raise InputError(
                f"for a {height}x{width} input the module gives grids {grids}, not those of strides {strides}"
            )
