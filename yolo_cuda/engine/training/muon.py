"""Muon: a kernel steps along its momentum, with all singular values of that brought near 1.

A few directions dominate a convolution's gradient, and Adam, which scales each weight alone, leaves the others to learn
slowly. The method and the polynomial are from Jordan et al., https://kellerjordan.github.io/posts/muon/.

`torch.optim.Muon` iterates on whole matrices, one at a time, which takes as much arithmetic as the network, and
many launches a layer. Here filters are taken in blocks, and the iteration runs once, on all their Gram matrices.
"""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

from yolo_cuda.utils.device import exact_float32
from yolo_cuda.utils.torch_internals import add_all, copy_all, scale_all

BLOCK = 64  # filters
MOMENTUM = 0.9
STEP_RMS = 0.3  # of the learning rate: about that of Adam's steps, so that one rate serves both
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 5
_LEAST_SQUARES = 1e-30  # a block without a gradient stays where it is


def suits_muon(kernel: Tensor) -> bool:
    """Not a 1 × 1 kernel: those hold few of the weights, but come in many lengths, and each costs two launches."""
    return kernel.ndim > 1 and kernel.shape[-1] > 1 and len(kernel) % BLOCK == 0 and _length(kernel) >= BLOCK


class Muon:
    """`lr_factors` holds a factor on the learning rate for some of `kernels`. Every kernel decays alike."""

    def __init__(
        self, kernels: Mapping[str, nn.Parameter], lr_factors: Mapping[str, float], weight_decay: float
    ) -> None:
        names = sorted(kernels, key=lambda name: _length(kernels[name]))
        self._kernels, self._weight_decay = [kernels[name] for name in names], weight_decay
        first = self._kernels[0]
        self._momentum = first.new_zeros(sum(kernel.numel() for kernel in self._kernels))
        self._scratch = torch.empty_like(self._momentum)  # the gradients, and then the steps
        self.momenta = dict(zip(names, self._as_kernels(self._momentum), strict=True))
        self._scratch_kernels = self._as_kernels(self._scratch)
        self._momentum_blocks, self._scratch_blocks = self._as_blocks(self._momentum), self._as_blocks(self._scratch)
        # A row of unit length has the root mean square 1 / sqrt(its length).
        sizes = [
            STEP_RMS * lr_factors.get(name, 1.0) * _length(kernels[name]) ** 0.5
            for name in names
            for _ in range(len(kernels[name]) // BLOCK)
        ]
        self._step_sizes = first.new_tensor(sizes)[:, None].expand(-1, BLOCK).diag_embed()
        self._grams = torch.empty_like(self._step_sizes)
        self._block_counts = [len(blocks) for blocks in self._momentum_blocks]

    @torch.no_grad()
    def step(self, learning_rate: float, is_finite: Tensor) -> None:
        """Takes the kernels' gradients from them. Nothing changes unless `is_finite`, which stays on the device."""
        # A layer that leads to no head gets no gradient.
        grads = [torch.zeros_like(kernel) if kernel.grad is None else kernel.grad for kernel in self._kernels]
        copy_all(self._scratch_kernels, grads)
        for kernel in self._kernels:
            kernel.grad = None
        self._momentum.lerp_(self._scratch.nan_to_num_(0, 0, 0), is_finite * (1 - MOMENTUM))

        with exact_float32():  # the iteration magnifies TF32's rounding past all bounds
            for blocks, grams in zip(self._momentum_blocks, self._grams.split(self._block_counts), strict=True):
                torch.bmm(blocks, blocks.mT, out=grams)
            mixings = self._mixings(is_finite).split(self._block_counts)
            for mixing, blocks, steps in zip(mixings, self._momentum_blocks, self._scratch_blocks, strict=True):
                torch.bmm(mixing, blocks, out=steps)
        scale_all(self._kernels, 1 - is_finite * (learning_rate * self._weight_decay))
        add_all(self._kernels, self._scratch_kernels, -learning_rate)

    def _mixings(self, is_finite: Tensor) -> Tensor:
        """For each block X, the Q for which Q X is its step size times the Newton-Schulz iteration's result.

        A round multiplies X by F, a polynomial in G = X Xᵀ. So Q becomes F Q and G becomes F G F, and X is not needed.
        """
        constant, linear, quadratic = _POLYNOMIAL
        squares = self._grams.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] + _LEAST_SQUARES
        grams, mixings = self._grams / squares, self._step_sizes * (squares.rsqrt() * is_finite)
        for left in reversed(range(_ROUNDS)):
            rest = torch.baddbmm(grams, grams, grams, beta=linear, alpha=quadratic)  # F, less its constant
            mixings = torch.baddbmm(mixings, rest, mixings, beta=constant)
            if left:
                grams = torch.baddbmm(grams, rest, grams, beta=constant)
                grams = torch.baddbmm(grams, grams, rest, beta=constant)
        return mixings

    def _as_kernels(self, flat: Tensor) -> list[Tensor]:
        """With the kernels' own strides. In either memory format, each filter is then one run of `flat`."""
        parts = flat.split([kernel.numel() for kernel in self._kernels])
        return [part.as_strided(like.shape, like.stride()) for part, like in zip(parts, self._kernels, strict=True)]

    def _as_blocks(self, flat: Tensor) -> list[Tensor]:
        """`[blocks, BLOCK, length]` for each length of filter."""
        totals = {length: sum(map(Tensor.numel, same)) for length, same in groupby(self._kernels, _length)}
        return [
            part.view(-1, BLOCK, length) for length, part in zip(totals, flat.split([*totals.values()]), strict=True)
        ]


def _length(kernel: Tensor) -> int:
    return kernel.numel() // len(kernel)
