"""ultralytics' `Conv` on the fused norm and activation, which work on channels_last activations.

A `Conv` returns the layout that the original would, because the code after it may rely on that. It is the model that
turns its input to channels_last, and only in training, once it has found that all its layers can take it.
"""

import copy
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from yolo_cuda.compat.comparison import same
from yolo_cuda.compat.double_backward import allow_double_backward, norm_twin
from yolo_cuda.compat.patching.replacement import Differs, NotCovered, Plan, Swap, runs_on
from yolo_cuda.ops.norm_act import batch_norm_act
from yolo_cuda.utils.torch_internals import has_hooks

_ACTIVATIONS: dict[type, dict[str, Any]] = {
    nn.SiLU: {"activation": "silu"},
    nn.Mish: {"activation": "mish"},
    nn.ReLU: {"slope": 0.0},
    nn.Identity: {"slope": 1.0},
}


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.is_contiguous(memory_format=torch.channels_last) and not tensor.is_contiguous()


def _is_altered(layer: nn.Module) -> bool:
    """Whether a program has hooked one of torch's layers, or given it another `forward`."""
    return has_hooks(layer) or "forward" in vars(layer) or not type(layer).forward.__module__.startswith("torch.nn.")


def _fused_forward(self: Any, x: Tensor) -> Any:
    if not runs_on(x):
        return NotImplemented
    norm, act = self.bn, self.act
    options = {"slope": act.negative_slope} if type(act) is nn.LeakyReLU else _ACTIVATIONS.get(type(act))
    if options is None or type(norm) is not nn.BatchNorm2d:
        raise NotCovered(f"we do not fuse {type(norm).__name__} with {type(act).__name__}")
    x = self.conv(x)
    if not _is_channels_last(x) or _is_altered(norm) or _is_altered(act) or unpack_dual(x).tangent is not None:
        return act(norm(x))
    output = batch_norm_act(x, norm, **options)
    allow_double_backward(output, partial(norm_twin, act))
    return output


def _contiguous(outputs: Any) -> Any:
    if type(outputs) is dict:
        return {name: _contiguous(value) for name, value in outputs.items()}
    if type(outputs) in (list, tuple):
        return type(outputs)(map(_contiguous, outputs))
    return outputs.contiguous() if isinstance(outputs, Tensor) and _is_channels_last(outputs) else outputs


class _ChannelsLastTraining:
    """`_predict_once` with channels_last activations inside. A model's first pass at each input shape is a trial."""

    def __init__(self, predict_once: Callable[..., Any]) -> None:
        self._predict_once = predict_once
        self._passed: WeakKeyDictionary[nn.Module, set[torch.Size]] = WeakKeyDictionary()
        self._failed: WeakKeyDictionary[nn.Module, str] = WeakKeyDictionary()

    def __call__(self, model: nn.Module, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not (model.training and torch.is_grad_enabled() and runs_on(x) and x.dim() == 4 and x.is_contiguous()):
            return NotImplemented
        if _is_channels_last(next(model.parameters(), x)):  # the first convolution changes the layout anyway
            return NotImplemented
        if x.requires_grad:  # its gradient would come back in channels_last
            return NotImplemented
        if model in self._failed:
            raise NotCovered(self._failed[model])
        _check_layers(model)

        def run() -> Any:
            return _contiguous(self._predict_once(model, x.to(memory_format=torch.channels_last), *args, **kwargs))

        if model not in self._passed:
            _keep_gradients_contiguous(model)
        passed = self._passed.setdefault(model, set())
        try:
            outputs = run() if x.shape in passed else _trial(model, run)
        except NotCovered as error:
            self._failed[model] = str(error)
            raise
        passed.add(x.shape)
        return outputs


def _check_layers(model: Any) -> None:
    """What a trial would not show. Hooks and layers may be added at any time, so every pass is checked."""
    for layer in model.model.modules():
        kind = type(layer)
        if has_hooks(layer):
            raise NotCovered("this model's layers have hooks, whose users may need contiguous activations")
        if not kind.__module__.startswith(("torch.", "ultralytics.")):  # it may read raw memory, or fail in backward
            raise NotCovered(f"this model's {kind.__name__} may need contiguous activations")
        if kind is nn.Dropout and layer.p > 0:
            raise NotCovered("this model's Dropout would drop other values in channels_last")


def _keep_gradients_contiguous(model: nn.Module) -> None:
    """`.grad` takes its weight's layout anyway, but what `torch.autograd.grad` returns does not."""
    for weight in model.parameters():
        if weight.requires_grad and weight.dim() == 4 and weight.shape[2:].numel() > 1:
            weight.register_hook(_contiguous)


def _trial(model: nn.Module, run: Callable[[], Any]) -> Any:
    """If the pass fails, the norms' statistics are put back, so that the original can repeat it."""
    statistics = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        return run()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError) as error:  # mostly a `view` in a layer that the user has added to the package
        for buffer, before in statistics:
            buffer.data.copy_(before)
        raise NotCovered(f"this model cannot take channels_last activations ({error})") from None


def conv_piece(_: ModuleType) -> Plan:
    conv_class = import_module("ultralytics.nn.modules.conv").Conv
    model_class = import_module("ultralytics.nn.tasks").BaseModel
    theirs, x = conv_class(4, 8, 3, act=nn.SiLU()), torch.randn(2, 5, 6, 4).permute(0, 3, 1, 2)
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours = copy.deepcopy(theirs)
    for training in (True, False):
        results = [_fused_forward(ours.train(training), x), theirs.train(training).forward(x)]
        if not (same(*results) and same(ours.state_dict(), theirs.state_dict())):
            raise Differs
    in_channels_last = _ChannelsLastTraining(model_class._predict_once)
    return Plan([Swap(conv_class, "forward", _fused_forward), Swap(model_class, "_predict_once", in_channels_last)])
