import math

import pytest
import torch
from torch import nn

from yolo_cuda.engine.training.muon import BLOCK, MOMENTUM, STEP_RMS, Muon, suits_muon

SHAPES = {"wide": (128, 16, 3, 3), "narrow": (64, 9, 3, 3), "as_wide": (64, 36, 2, 2)}
FINITE = torch.tensor(True)


def new_kernels(memory_format=torch.channels_last):
    return {name: nn.Parameter(torch.randn(shape).to(memory_format=memory_format)) for name, shape in SHAPES.items()}


def newton_schulz(block):
    """As published: on the matrix itself."""
    block = block.double() / block.double().norm()
    for _ in range(5):
        gram = block @ block.T
        block = 3.4445 * block + (-4.775 * gram + 2.0315 * gram @ gram) @ block
    return block


@pytest.mark.parametrize("memory_format", [torch.channels_last, torch.contiguous_format])
def test_steps_follow_the_published_iteration_block_by_block(memory_format):
    kernels, factors = new_kernels(memory_format), {"as_wide": 0.25}
    muon = Muon(kernels, factors, weight_decay=0.5)
    expected = {name: kernel.detach().double().flatten(1).clone() for name, kernel in kernels.items()}
    momenta = dict.fromkeys(kernels, 0)
    for rate in (0.1, 0.03):
        for name, kernel in kernels.items():
            kernel.grad = torch.randn_like(kernel)
            momenta[name] = MOMENTUM * momenta[name] + kernel.grad.flatten(1)
            direction = torch.cat([newton_schulz(block) for block in momenta[name].split(BLOCK)])
            size = STEP_RMS * factors.get(name, 1) * math.sqrt(direction.shape[1])
            expected[name] = expected[name] * (1 - 0.5 * rate) - rate * size * direction
        muon.step(rate, FINITE)
    assert all(kernel.grad is None for kernel in kernels.values())
    actual = {name: kernel.detach().double().flatten(1) for name, kernel in kernels.items()}
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("size", [0.0, 1e-30, 1e-12, 1.0, 1e10])
def test_a_gradient_of_rank_one_gives_a_bounded_step(size):
    """All other eigenvalues of its Gram matrix are rounding errors, of either sign."""
    kernel = nn.Parameter(torch.zeros(64, 4608))
    kernel.grad = size * torch.randn(64, 1) * torch.randn(1, 4608)
    Muon({"kernel": kernel}, {}, 0).step(1 / (STEP_RMS * math.sqrt(4608)), FINITE)
    largest, second = torch.linalg.svdvals(kernel.detach())[:2].tolist()
    assert (0.6 if size > 1e-20 else 0) <= largest <= (1.3 if size else 0)
    assert second < 0.05


def test_a_kernel_without_a_gradient_stays():
    kernels = new_kernels()
    before = {name: kernel.clone() for name, kernel in kernels.items()}
    kernels["wide"].grad = torch.randn_like(kernels["wide"])
    Muon(kernels, {}, 0).step(0.1, FINITE)
    assert [name for name, kernel in kernels.items() if not torch.equal(kernel, before[name])] == ["wide"]


def test_narrow_depthwise_and_pointwise_kernels_are_left_to_adam():
    shapes = [(64, 8, 3, 3), (32, 16, 3, 3), (96, 16, 3, 3), (128, 1, 3, 3), (64, 256, 1, 1), (128,)]
    assert [suits_muon(torch.empty(shape)) for shape in shapes] == [True] + [False] * 5
