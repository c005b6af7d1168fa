import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import leaky_relu

from tests.cases import DTYPES
from yolo_cuda.ops.norm_act import batch_norm_act, bias_act_


def activations(shape, device, dtype=torch.float32, mean=0.0, deviation=1.0):
    values = (torch.randn(shape, dtype=torch.float64) * deviation + mean).to(device, dtype)
    return values.contiguous(memory_format=torch.channels_last).requires_grad_()


def make_norm(channels, device, dtype=torch.float32, **options):
    norm = nn.BatchNorm2d(channels, **options)
    for value in (norm.weight, norm.bias, norm.running_mean):
        if value is not None:
            nn.init.normal_(value)
    if norm.running_var is not None:
        nn.init.uniform_(norm.running_var, 0.5, 2)
    return norm.to(device, dtype)


def assert_close(actual, exact, tolerance):
    """Within `tolerance` of the tensor's largest value, plus one rounding to its own type."""
    rounding = torch.finfo(actual.dtype).eps / 2 if actual.is_floating_point() else 0
    scale = float(exact.detach().abs().max())
    torch.testing.assert_close(actual.cpu().double(), exact.double(), rtol=rounding, atol=tolerance * scale)


def check(x, norm, slope=0.1, with_residual=True, tolerance=2e-6):
    residual = activations(x.shape, x.device, x.dtype) if with_residual else None
    inputs = [x, residual] if with_residual else [x]
    exact_norm = copy.deepcopy(norm).to("cpu", torch.float64)
    exact_inputs = [value.detach().to("cpu", torch.float64).contiguous().requires_grad_() for value in inputs]
    output = batch_norm_act(x, norm, slope, residual)
    exact = leaky_relu(exact_norm(exact_inputs[0]), slope) + (exact_inputs[1] if with_residual else 0)
    assert output.dtype == x.dtype
    assert output.is_contiguous(memory_format=torch.channels_last)

    upstream = torch.randn(x.shape).to(x)
    grads = torch.autograd.grad(output, [*inputs, *norm.parameters()], upstream)
    exact_grads = torch.autograd.grad(exact, [*exact_inputs, *exact_norm.parameters()], upstream.cpu().double())
    pairs = zip((output, *grads, *norm.buffers()), (exact, *exact_grads, *exact_norm.buffers()), strict=True)
    for ours, theirs in pairs:
        assert_close(ours, theirs, 1e-12 if x.dtype == torch.float64 else tolerance)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("channels", [5, 32])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes(device, dtype, channels, training):
    norm = make_norm(channels, device, torch.promote_types(dtype, torch.float32)).train(training)
    check(activations((3, channels, 7, 9), device, dtype), norm)


@pytest.mark.parametrize(
    "shape",
    [(3, 1, 1, 1), (1, 4, 1, 3), (2, 3, 90, 95), (2, 24, 33, 31), (2, 255, 3, 5), (1, 264, 5, 5), (2, 1024, 6, 6)],
)
def test_shapes(device, shape):
    check(activations(shape, device), make_norm(shape[1], device), with_residual=False)


@pytest.mark.parametrize("slope", [0.0, 1.0])
@pytest.mark.parametrize(
    "options", [{"momentum": None}, {"affine": False}, {"track_running_stats": False}, {"eps": 0.1}], ids=str
)
def test_batch_norm_options_over_several_steps(device, options, slope):
    norm = make_norm(8, device, **options)
    for training in (True, True, False):
        check(activations((2, 8, 5, 5), device), norm.train(training), slope)


def test_large_mean_and_small_variance(device):
    x, norm = activations((4, 8, 40, 40), device, mean=1000, deviation=0.1), make_norm(8, device, momentum=1.0)
    check(x, norm, slope=1.0, tolerance=1e-3)  # float32 holds the mean only to 3e-4 of the deviation
    assert_close(norm.running_var, x.cpu().double().var((0, 2, 3)), 2e-6)


def test_half_precision_parameters(device):
    check(activations((2, 16, 5, 5), device, torch.float16), make_norm(16, device, torch.float16))


def test_planar_and_misaligned_inputs(device):
    check(torch.randn(2, 8, 5, 5, device=device, requires_grad=True), make_norm(8, device))
    shifted = torch.randn(401, device=device)[1:].view(2, 5, 5, 8).permute(0, 3, 1, 2)
    check(shifted.requires_grad_(), make_norm(8, device))


def test_same_bits_on_every_run(device):
    x, norm = activations((2, 16, 50, 50), device), make_norm(16, device)
    upstream = torch.randn_like(x)
    first, second = (torch.autograd.grad(batch_norm_act(x, norm, 0.1), [x, norm.weight], upstream) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize("channels", [16, 255])
@pytest.mark.parametrize("dtype", DTYPES)
def test_bias_act_in_place(device, dtype, channels, layout):
    x, residual = (torch.randn(2, channels, 5, 3).to(device, dtype, memory_format=layout) for _ in range(2))
    bias = torch.randn(channels).to(x)
    exact = leaky_relu(x.double() + bias.double()[:, None, None], 0.1) + residual.double()
    assert bias_act_(x, bias, 0.1, residual) is x
    assert_close(x, exact.cpu(), 2e-7)


def test_bias_act_is_differentiable(device):
    x, bias = activations((1, 2, 2, 3), device, torch.float64), torch.randn(2).to(device, torch.float64)
    assert torch.autograd.gradcheck(lambda x, bias: bias_act_(x, bias, 0.1), (x, bias.requires_grad_()))


def test_refusals():
    x = torch.zeros(2, 4, 3, 3)
    with pytest.raises(ValueError, match=r"expected contiguous \[4\]"):
        batch_norm_act(x, nn.BatchNorm2d(5), 0.1)
    with pytest.raises(ValueError, match="residual"):
        batch_norm_act(x, nn.BatchNorm2d(4), 0.1, x[:1])
    with pytest.raises(ValueError, match="more than one value"):
        batch_norm_act(x[:1, :, :1, :1], nn.BatchNorm2d(4), 0.1)
    with pytest.raises(TypeError, match="SyncBatchNorm"):
        batch_norm_act(x, nn.SyncBatchNorm(4), 0.1)
