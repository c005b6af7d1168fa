"""Every private torch call that the package makes, each with its reason. Look here first when a new torch breaks us."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

# Padding, stride, dilation and groups.
ConvGeometry = tuple[Sequence[int] | str, Sequence[int], Sequence[int], int]
# oneDNN's name for an activation, its parameters and its algorithm.
FusedActivation = tuple[str, list[float], str]


def current_stream(device_index: int) -> int:
    """The stream's handle. `torch.cuda.current_stream` builds a Python object, at twenty times the cost."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_recording() -> bool:
    """Whether a compiler, tracer or dispatch mode must see each operator. Dispatch modes have no public test."""
    return torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()


def in_func_transform() -> bool:
    """Whether torch.func has wrapped the tensors, which then have no memory to point at. There is no public test."""
    return torch._C._are_functorch_transforms_active()


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` does more than its `forward`. Hooks cannot be listed publicly."""
    own = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(own or nn.modules.module._has_any_global_hook())


def norm_tensors(norm: nn.BatchNorm2d) -> tuple[Any, Any, Any, Any, Any]:
    """Weight, bias, running mean, running variance and batch count.

    As attributes, each costs a failed lookup and `Module.__getattr__`: together a quarter of a fused forward call.
    """
    parameters, buffers = norm._parameters, norm._buffers
    try:
        running = buffers["running_mean"], buffers["running_var"], buffers["num_batches_tracked"]
        return parameters["weight"], parameters["bias"], *running
    except KeyError:  # pruning, parametrisations and DataParallel keep theirs elsewhere
        return norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.num_batches_tracked


def copy_all(destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """`copy_` for each pair, in one launch where layouts agree. The public interface has no multi-tensor copy."""
    torch._foreach_copy_(list(destinations), list(sources))


def add_all(destinations: Sequence[Tensor], sources: Sequence[Tensor], alpha: float) -> None:
    """`add_` for each pair, as `copy_all` copies."""
    torch._foreach_add_(list(destinations), list(sources), alpha=alpha)


def scale_all(tensors: Sequence[Tensor], factor: Tensor) -> None:
    """`mul_` by one 0-d tensor, as `copy_all` copies."""
    torch._foreach_mul_(list(tensors), factor)


def skip_step_unless(optimizer: torch.optim.Optimizer, is_finite: Tensor) -> None:
    """Lets a fused optimiser skip its next step without a sync. The public way, GradScaler, adds ten launches."""
    optimizer.found_inf = (~is_finite).float()  # type: ignore[attr-defined]


def cpu_has_bfloat16() -> bool:
    """Whether the processor multiplies bfloat16 itself. `torch.backends.cpu` names only the vector width."""
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


def onednn_runs_bfloat16() -> bool:
    """Whether `packed_convolution` takes bfloat16, natively or not. Only a private operator says."""
    return torch.ops.mkldnn._is_mkldnn_bf16_supported()


def pack_weight(weight: Tensor, geometry: ConvGeometry, input_shape: Sequence[int]) -> Tensor:
    """A weight in oneDNN's layout, which the public convolution makes anew on every call."""
    return torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def packed_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: ConvGeometry, activation: FusedActivation
) -> Tensor:
    """A convolution and its activation in one pass. The public way to it is torch.compile, which takes minutes."""
    return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, *activation)
