"""CUDA's rules. A function mode turns `device=` into a mark; a dispatch mode passes it on, refuses and counts."""

import contextlib

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from tests.pretend_gpu.state import HOST, Base, call, place, place_of, queue, storage, tensors

_METADATA = {"__get__", "__set__", "device", "_parse_to", "size", "stride", "data_ptr", "numel", "dim"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_SYNCING = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "_unique2", "unique_dim"}
_SYNCING |= {"unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_LAUNCH = ("empty", "new_empty", "detach", "lift_fresh", "_unsafe_view", "_record_function", "set_", "resize_")
_NO_LAUNCH += ("sym_", "_local_scalar_dense")


@contextlib.contextmanager
def modes():
    with torch._C._EnableTorchFunction(), Placement(), Rules():
        yield


class Placement(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if name in _METADATA:
            return func(*args, **(kwargs or {}))
        before = call.target, call.is_explicit, call.may_mix
        try:
            inputs = tensors(args, kwargs)
            call.target, call.is_explicit = max(map(place, inputs), default=HOST), False
            if name in ("to", "cuda", "cpu", "type_as"):
                return _convert(name, *args, **(kwargs or {}))
            return _call(func, name, args, dict(kwargs or {}), inputs)
        finally:
            call.target, call.is_explicit, call.may_mix = before


def _convert(name, tensor, *args, copy=False, **kwargs):
    if name in ("cuda", "cpu"):
        device = args[0] if args else kwargs.pop("device", None)
        args = (name if device is None else device,)
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    device = next((other.device for other in tensors(args)), device)
    target = place(tensor) if device is None else place_of(device)
    if target is None:
        return Base.to(tensor, *args, **kwargs, copy=copy)
    return _move(tensor, target, non_blocking, dtype=dtype or tensor.dtype, copy=copy, memory_format=memory_format)


def _move(tensor, target, non_blocking=False, **options):
    if target == place(tensor):
        return Base.to(tensor, **options)
    call.target, call.is_explicit = target, True
    result = Base.to(tensor, **options | {"copy": True})
    _transfer(tensor, result, non_blocking)
    return result


def _transfer(source, destination, non_blocking):
    to_host = place(destination) == HOST
    if not to_host and place(source) != HOST:
        return
    if non_blocking:
        queue.start_copy(destination if to_host else source, to_host)
    else:
        queue.sync(f"blocking copy to the {'host' if to_host else 'GPU'}")


def _call(func, name, args, kwargs, inputs):
    on_gpu = call.target != HOST
    if on_gpu and name in ("numpy", "__array__") and not kwargs.get("force"):
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
    if name in ("numpy", "__array__", "tolist", "__repr__", "__reduce_ex__"):
        queue.sync(name) if on_gpu else queue.check_arrived(inputs)
    call.may_mix |= name in ("__deepcopy__", "__repr__", "__reduce_ex__")
    if kwargs.get("device") is not None and (target := place_of(kwargs["device"])) is not None:
        if name in _CONSTRUCTORS and isinstance(args[0], Tensor) and name != "new_tensor":
            return _move(func(*args, **kwargs | {"device": None}), target)
        call.target, call.is_explicit, kwargs["device"] = target, True, torch.device("cpu")
    if call.target != HOST and kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    pinned = kwargs.pop("pin_memory", False)
    result = func(*args, **kwargs)
    if name in _CONSTRUCTORS and call.target != HOST and place(result) == HOST:
        return _move(result, call.target)
    if name == "__deepcopy__" or pinned:
        storage(result).place, storage(result).pinned = call.target, pinned
    return result


class Rules(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__.split(".")[0], kwargs or {}
        if func.namespace == "yolo_cuda":  # its implementation is Python, which needs the modes back
            with modes():
                return func.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        inputs = tensors(args, kwargs)
        source = max(map(place, inputs), default=HOST)
        target = call.target if call.is_explicit or not inputs else source
        if source != HOST and not call.may_mix and not call.is_explicit:
            _check(name, args, inputs)
        if source != HOST and name in _SYNCING:
            queue.sync(name)
        if name == "_local_scalar_dense":
            queue.check_arrived(inputs)
        if source == target == HOST:
            return func(*args, **kwargs)
        if not func.is_view and not name.startswith(_NO_LAUNCH):
            queue.count(name, _launches(name, args))
        result = _run(func, name, args, kwargs)
        known = {id(storage(value)) for value in inputs}
        for value in tensors(result):
            if id(storage(value)) not in known:
                storage(value).place = target
        return result


def _run(func, name, args, kwargs):
    if not name.startswith("convolution") or (dtype := args[0].dtype) not in (torch.float16, torch.bfloat16):
        return func(*args, **kwargs)
    # Tensor cores add up in float32, and many processors are slow at anything else.
    result = func(*tree_map_only(Tensor, Tensor.float, args), **kwargs)
    return tree_map_only(Tensor, lambda value: value.to(dtype), result)


def _check(name, args, inputs):
    if name == "copy_":
        if place(args[0]) != place(args[1]):
            _transfer(args[1], args[0], non_blocking=bool(args[2:] and args[2]))
        return
    if name in _INDEXING:
        _check_indices(name, args)
        inputs = tensors(args[0], args[2:])
    if name.startswith("_fused_") and not _have_equal_layouts(args[:4]):
        raise RuntimeError("params, grads, exp_avgs, and exp_avg_sqs must have same dtype, device, and layout")
    written = args[0] if name.endswith("_") else None
    places = {place(value) for value in inputs if value.dim() or place(value) != HOST or value is written}
    if len(places) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {sorted(places)}")


def _check_indices(name, args):
    indices = tensors(args[1])
    on_host = [place(index) == HOST for index in indices]
    if place(args[0]) == HOST and not all(on_host):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
    is_masked_fill = name != "index" and args[2].dim() == 0 and on_host == [False]
    if (any(on_host) or any(index.dtype == torch.bool for index in indices)) and not is_masked_fill:
        queue.sync("indexing by a mask or by host indices")


def _launches(name, args):
    """A multi-tensor operation is one launch only where its lists agree in layout; otherwise it is a loop."""
    is_loop = name.startswith("_foreach_") and not _have_equal_layouts(args, converts=name == "_foreach_copy_")
    return len(args[0]) if is_loop else 1


def _have_equal_layouts(args, converts=False):
    def layout(value):
        strides = [stride for stride, size in zip(value.stride(), value.shape, strict=True) if size > 1]
        return (None if converts else value.dtype, *strides)

    lists = [each for each in args if isinstance(each, list | tuple) and tensors(each)]
    return all(len(set(map(layout, group))) == 1 for group in zip(*lists, strict=False))
