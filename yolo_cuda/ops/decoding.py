"""Fused decode."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.checks import check_heads, real_dtype
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.ops import native
from yolo_cuda.ops.autograd import first_order_only


def count_rows(heads: Sequence[Tensor], spec: HeadSpec) -> int:
    """The anchors of one image."""
    rows = 0
    for head, anchors in zip(heads, spec.anchors, strict=True):
        shape = head.shape
        rows += len(anchors) * shape[2] * shape[3]
    return rows


def empty_grads(heads: Sequence[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(head) for head in heads]


def _empty_rows(heads: Sequence[Tensor], spec: HeadSpec) -> Tensor:
    first = heads[0]
    shape = (first.shape[0], count_rows(heads, spec), 5 + spec.num_classes)
    return first.new_empty(shape, dtype=real_dtype(first.dtype))


@native.operator("decode(Tensor[] heads, HeadSpec spec) -> Tensor", _empty_rows)
def _decode(heads: Sequence[Tensor], spec: HeadSpec) -> Tensor:
    rows = _empty_rows(heads, spec)
    native.lib.decode(native.where(rows), native.kernel_spec(spec), heads, rows)
    return rows


@native.operator("decode_backward(Tensor[] heads, HeadSpec spec, Tensor upstream) -> Tensor[]", empty_grads)
def _decode_backward(heads: Sequence[Tensor], spec: HeadSpec, upstream: Tensor) -> list[Tensor]:
    grads = empty_grads(heads)
    native.lib.decode_backward(native.where(upstream), native.kernel_spec(spec), heads, upstream.contiguous(), grads)
    return grads


class _Decode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: HeadSpec, *heads: Tensor) -> Tensor:
        ctx.spec = spec
        ctx.save_for_backward(*heads)
        return _decode(heads, spec)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        heads = ctx.saved_tensors
        return None, *first_order_only(_decode_backward(heads, ctx.spec, upstream), upstream, *heads)


@_decode.with_gradient
def _differentiable_decode(heads: Sequence[Tensor], spec: HeadSpec) -> Tensor:
    return _Decode.apply(spec, *heads)


def decode(heads: Sequence[Tensor], spec: HeadSpec) -> Tensor:
    """Turns raw heads into boxes and probabilities. Differentiable.

    Args:
        heads: For each of `spec.strides`, `[B, A*(5+C), gh, gw]` or `[B, A, gh, gw, 5+C]`, with any strides.
        spec: What the heads mean.

    Returns:
        `[B, N, 5+C]` rows of cx, cy, w, h in input pixels, objectness and class probabilities, in the order of head,
        anchor, line and column. They are float32, or float64 for float64 heads.
    """
    check_heads(heads, spec)
    return _differentiable_decode(heads, spec)
