"""The compiled extension, and the registration of its kernels as torch operators."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.ops.schema import Schema
from yolo_cuda.utils.source_hash import source_hash
from yolo_cuda.utils.torch_internals import current_stream, is_recording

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
    return index, current_stream(index), _allocator(index)


@cache
def _allocator(index: int) -> Callable[[int], Tensor]:
    return partial(torch.empty, dtype=torch.uint8, device=torch.device("cuda", index))


@lru_cache(maxsize=256)
def kernel_spec(spec: HeadSpec) -> Any:
    """The spec as the extension's functions take it."""
    return lib.Spec(
        anchors=spec.anchors,
        strides=spec.strides,
        classes=spec.num_classes,
        scale_xy=spec.scale_xy,
        square=spec.wh == "square",
    )


class Operator(Generic[Parameters, Result]):
    """A kernel that is also registered as `torch.ops.yolo_cuda.NAME`. Its results have no gradient.

    Eager calls go straight to the kernel: the dispatcher costs as much as a small one, and only a tracer needs it.
    Arguments are positional.
    """

    def __init__(self, schema: str, fake: Callable[..., Any], kernel: Callable[Parameters, Result]) -> None:
        self._kernel = untyped = cast(Callable[..., Result], kernel)
        self._schema = parsed = Schema(schema, kernel)
        self._name = name = _library.define(parsed.text)
        _library.impl(name, lambda *flat: untyped(*parsed.unflatten(flat)), "CompositeExplicitAutograd")
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"yolo_cuda::{name}", lambda *flat: fake(*parsed.unflatten(flat)), lib=_library)
        self.registered = getattr(torch.ops.yolo_cuda, name).default

    def __call__(self, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return self.registered(*self.flatten(*args), **kwargs) if is_recording() else self._kernel(*args, **kwargs)

    def flatten(self, *args: Any) -> list[Any]:
        """The arguments of `registered`, from the kernel's."""
        return self._schema.flatten(args)

    def with_gradient(self, function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        """Makes the operator differentiable, also in the graphs of torch.export, make_fx and torch.jit.trace.

        Those record an operator and forget the autograd Function around it, so the operator must call the Function.

        Args:
            function: Takes and returns what the kernel does, by way of a Function whose forward calls this operator.

        Returns:
            What to call in place of `function`.
        """
        untyped = cast(Callable[..., Result], function)

        def at_autograd(keys: Any, *flat: Any) -> Result:
            if torch.is_grad_enabled():  # it is not in the Function's forward
                return untyped(*self._schema.unflatten(flat))
            return self.registered.redispatch(keys.remove(keys.highestPriorityTypeId()), *flat)

        for key in ("AutogradCPU", "AutogradCUDA"):
            _library.impl(self._name, at_autograd, key, with_keyset=True)

        def call(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
            return self(*args, **kwargs) if is_recording() else function(*args, **kwargs)

        return call


def operator(
    schema: str, fake: Callable[..., Any]
) -> Callable[[Callable[Parameters, Result]], Operator[Parameters, Result]]:
    """A decorator that makes an `Operator` of a kernel.

    Args:
        schema: A torch schema, in which a parameter may also be a record such as `HeadSpec spec`: see `Schema`.
        fake: Allocates the results, from the kernel's arguments.
    """
    return partial(Operator, schema, fake)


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
