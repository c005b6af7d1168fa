"""Second derivatives, which the kernels refuse but programs written for the originals may take.

Only a backward pass with `create_graph=True` changes: it differentiates the same operation in plain PyTorch.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from yolo_cuda.reference.ratio_loss import ratio_loss
from yolo_cuda.reference.task_aligned import TaskAlignedLoss

# From a kernel's autograd node and the tensors that it saved: its outputs again, and its tensor inputs, each in order.
Twin = Callable[..., tuple[Sequence[Tensor], Sequence[Tensor | None]]]


def allow_double_backward(output: Tensor, twin: Twin) -> None:
    """`output` comes straight from a kernel. Nothing is kept alive that its node would free."""
    if not torch.compiler.is_compiling() and (node := output.grad_fn) is not None:
        node.register_hook(partial(_differentiable_grads, weakref.ref(node), twin))


def _differentiable_grads(node: Callable[[], Any], twin: Twin, grads: Sequence[Any], upstream: Sequence[Any]) -> Any:
    if not torch.is_grad_enabled():
        return None
    # Through views, so that one input's gradient does not take in what reaches it by way of another.
    outputs, inputs = twin(node(), *(None if saved is None else saved.view_as(saved) for saved in node().saved_tensors))
    used = [(output, grad) for output, grad in zip(outputs, upstream, strict=False) if grad is not None]
    if not used:
        return None
    tensors = [tensor for tensor in inputs if tensor is not None]
    wanted = {place: tensors[place] for place, grad in enumerate(grads) if grad is not None}
    wanted = {place: tensor for place, tensor in wanted.items() if tensor.requires_grad}
    outputs, upstream = zip(*used, strict=True)
    found = torch.autograd.grad(outputs, list(wanted.values()), upstream, create_graph=True, materialize_grads=True)
    return tuple((dict(enumerate(grads)) | dict(zip(wanted, found, strict=True))).values())


def norm_twin(activation: Callable[[Tensor], Tensor], node: Any, x: Tensor, *saved: Any) -> Any:
    weight, bias, *statistics = saved
    is_frozen = len(statistics) == 2
    mean, variance = statistics if is_frozen else (None, None)
    normalised = batch_norm(x, mean, variance, weight, bias, training=not is_frozen, eps=node.options[0])
    return [activation(normalised)], [x, weight, bias]


def task_aligned_twin(node: Any, boxes: Tensor, scores: Tensor, targets: Tensor, *saved: Any) -> Any:
    recipe = node.recipe
    loss = TaskAlignedLoss(**recipe._asdict(), class_weights=saved[0])(boxes, scores, targets, node.size)
    parts = torch.stack((loss.box, loss.cls, loss.dfl))
    return [parts, parts * parts.new_tensor((recipe.box_weight, recipe.cls_weight, recipe.dfl_weight))], [boxes, scores]


def ratio_twin(node: Any, _state: Tensor, targets: Tensor, anchors: Tensor, *heads: Tensor) -> Any:
    return ratio_loss(heads, targets, anchors, node.num_classes, node.recipe)[:1], [targets, anchors, *heads]
