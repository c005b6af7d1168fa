"""The compiled extension, and the registration of its kernels as torch operators."""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.utils.source_hash import source_hash

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _load_extension(checkout: Path) -> Any:
    rebuild = f"run `pip install .` or `pip install -e .` in {checkout}"
    in_checkout = (checkout / "csrc" / "bindings.cpp").is_file() and (checkout / "build_support").is_dir()
    try:
        import _yolo_cuda
    except ModuleNotFoundError:
        raise ImportError(f"yolo_cuda's kernels are not built: {rebuild if in_checkout else 'reinstall it'}") from None
    # Raw pointers cross into the extension, so one built from other sources could corrupt memory.
    if in_checkout and _yolo_cuda.source_hash != source_hash(checkout / "csrc"):
        if Path(_yolo_cuda.__file__).resolve().parent == checkout:  # this copy would hide a newly installed one
            rebuild = f"run `pip install -e .` in {checkout}"
        raise ImportError(f"{_yolo_cuda.__file__} was built from other sources than this checkout's: {rebuild}")
    return _yolo_cuda


lib = _load_extension(Path(__file__).resolve().parents[2])
_library = torch.library.Library("yolo_cuda", "DEF")


def where(tensor: Tensor) -> int | tuple[int, int, Callable[[int], Tensor]]:
    """The first argument of every kernel: a thread count, or the tensor's GPU with its current stream."""
    if tensor.is_cpu:
        return torch.get_num_threads()
    if not tensor.is_cuda:
        raise ValueError(f"yolo_cuda's kernels run on cpu and cuda, got a tensor on {tensor.device}")
    index = tensor.get_device()
    return index, torch._C._cuda_getCurrentRawStream(index), _allocator(index)


@cache
def _allocator(index: int) -> Callable[[int], Tensor]:
    return partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda", index))


@lru_cache(maxsize=256)
def parse_spec(literal: str) -> HeadSpec:
    return HeadSpec(*ast.literal_eval(literal))


@lru_cache(maxsize=256)
def kernel_spec(literal: str) -> Any:
    spec = parse_spec(literal)
    return lib.Spec(spec.anchors, spec.strides, spec.num_classes, spec.scale_xy, spec.wh == "square")


def operator(
    schema: str, fake: Callable[..., Any]
) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Registers a kernel as `torch.ops.yolo_cuda.NAME`. `fake` gives its outputs' shapes."""

    def register(kernel: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        name = _library.define(schema)
        _library.impl(name, kernel, "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")  # the Functions around it differentiate
        torch.library.register_fake(f"yolo_cuda::{name}", fake, lib=_library)
        registered = getattr(torch.ops.yolo_cuda, name).default

        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            # The dispatcher costs as much as a small kernel, and only a tracer needs it.
            if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
                return registered(*args, **kwargs)
            return kernel(*args, **kwargs)

        return call

    return register


@dataclass(frozen=True)
class BuildInfo:
    cuda_version: str | None  # None in a CPU-only build
    architectures: tuple[str, ...]  # sm_N is machine code, compute_N PTX
    driver_version: str | None  # the newest CUDA that the driver runs; None without a driver


def build_info() -> BuildInfo:
    runtime, driver = (f"{number // 1000}.{number % 1000 // 10}" if number else None for number in lib.cuda_versions())
    entries = [entry for entry in lib.architectures.split(";") if entry]
    machine_code = [f"sm_{entry.removesuffix('-real')}" for entry in entries]
    ptx = [f"compute_{entry}" for entry in entries if not entry.endswith("-real")]
    return BuildInfo(runtime, (*machine_code, *ptx), driver)
