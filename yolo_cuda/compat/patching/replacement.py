"""Replaces a function or a method, so that it can be put back and so that the original is there for other uses.

Classes stay the package's own, and nothing is stored on their instances: pickles never mention yolo_cuda.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from yolo_cuda.compat.comparison import comparing, is_comparing
from yolo_cuda.ops.norm_act import bias_act_
from yolo_cuda.utils.torch_internals import has_hooks, in_func_transform


class Differs(Exception):
    """Raised by a piece whose original gives other results than ours."""


class NotCovered(Exception):
    """Raised by a replacement, with the reason, for a use that the user should know to be the original's."""


class Swap(NamedTuple):
    """`ours` takes the original's arguments. It may also return NotImplemented, to leave a call to it in silence."""

    owner: Any  # a module or a class
    name: str
    ours: Callable[..., Any]


class Plan(NamedTuple):
    """What a piece has compared and found equal."""

    swaps: Sequence[Swap]
    limits: Sequence[str] = ()  # the uses that keep the original


# Compares a part of an imported module with ours. Under its name, it is one item of what `patch` reports.
Piece = Callable[[ModuleType], Plan]


class LossComparison:
    """Programs change their loss objects. So each is compared at its first call, and again when it has a new part."""

    def __init__(self, compare: Callable[[Any], Any]) -> None:
        self._compare = compare
        self._verdicts: WeakKeyDictionary[Any, tuple[list[Any], Any]] = WeakKeyDictionary()

    def verdict(self, criterion: Any) -> Any:
        """What `compare` has returned for the object. Raises NotCovered if that was false, or if it failed."""
        name = type(criterion).__name__
        modules = [each for part in vars(criterion).values() if isinstance(part, nn.Module) for each in part.modules()]
        if any(map(has_hooks, modules)):
            raise NotCovered(f"a part of this {name} has hooks")
        parts = [part for module in modules for part in (module, type(module).forward, *module.buffers(recurse=False))]
        compared, verdict = self._verdicts.get(criterion, (None, None))
        if compared is None or list(map(id, compared)) != list(map(id, parts)):
            verdict = None
            with contextlib.suppress(Exception), comparing():
                verdict = self._compare(criterion)
            self._verdicts[criterion] = parts, verdict
        if not verdict:
            raise NotCovered(f"this {name} does not give the results that ours does")
        return verdict


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or in_func_transform()


def runs_on(value: Any) -> bool:
    """Whether `value` is a plain tensor on a device that this build has kernels for."""
    if type(value) is not Tensor or not (value.is_cpu or value.is_cuda):
        return False
    if value.is_cuda and (failure := _launch_failure(value.device)):
        raise NotCovered(failure)
    return True


@functools.cache
def _launch_failure(device: torch.device) -> str | None:
    """A CPU-only build, an old driver or a missing architecture shows at the first launch."""
    try:
        bias_act_(torch.zeros(1, 1, 1, 1, device=device), torch.zeros(1, device=device), 1.0)
    except RuntimeError as error:
        return str(error)
    return None


class Replacement:
    """A swap that is in place. `notify` gets the reason whenever a call is refused and the original takes it."""

    def __init__(self, swap: Swap, notify: Callable[[str], None]) -> None:
        self._swap, self._is_active = swap, True
        self._original = original = getattr(swap.owner, swap.name)

        @functools.wraps(original)
        def replaced(*args: Any, **kwargs: Any) -> Any:
            # Exported graphs must run without yolo_cuda, and compilers fuse the original's operations themselves.
            if is_traced() or is_comparing.get() or not self._is_active:
                return original(*args, **kwargs)
            refusal = None
            try:
                if (result := swap.ours(*args, **kwargs)) is not NotImplemented:
                    return result
            except (NotCovered, NotImplementedError, TypeError, ValueError) as error:
                refusal = str(error)
            result = original(*args, **kwargs)  # for input that is simply wrong, it raises what the program expects
            if refusal is not None:
                notify(refusal)
            return result

        vars(replaced)["__prepare_scriptable__"] = lambda: original  # what TorchScript compiles in its place
        self._replaced = replaced
        self._rebind(original, replaced)

    def undo(self) -> None:
        self._is_active = False  # for bound methods and whatever else still holds the replacement
        self._rebind(self._replaced, self._original)

    def _rebind(self, old: Any, new: Any) -> None:
        """A function is rebound in every module, since `from ... import` has copied it."""
        owner, name = self._swap.owner, self._swap.name
        if getattr(owner, name, None) is old:
            setattr(owner, name, new)
        if not isinstance(owner, ModuleType):
            return
        for module in list(sys.modules.values()):
            if issubclass(type(module), ModuleType):
                names = object.__getattribute__(module, "__dict__")  # `vars` would make a lazy module load
                names.update({name: new for name, value in list(names.items()) if value is old})
