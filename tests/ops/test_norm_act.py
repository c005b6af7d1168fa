import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import leaky_relu, mish, silu
from torch.nn.utils import prune

from tests import emulator
from tests.cases import DTYPES
from yolo_cuda.ops import native, norm_act
from yolo_cuda.ops.norm_act import batch_norm_act, bias_act_


def activate(z, activation, slope=0.1):
    return leaky_relu(z, slope) if activation == "leaky" else {"silu": silu, "mish": mish}[activation](z)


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


def check(x, norm, slope=0.1, with_residual=True, tolerance=2e-6, activation="leaky"):
    residual = activations(x.shape, x.device, x.dtype) if with_residual else None
    inputs = [x, residual] if with_residual else [x]
    exact_norm = copy.deepcopy(norm).to("cpu", torch.float64)
    exact_inputs = [value.detach().to("cpu", torch.float64).contiguous().requires_grad_() for value in inputs]
    output = batch_norm_act(x, norm, slope, residual, activation)
    exact = activate(exact_norm(exact_inputs[0]), activation, slope) + (exact_inputs[1] if with_residual else 0)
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
@pytest.mark.parametrize("activation", ["leaky", "silu", "mish"])
def test_dtypes(device, activation, dtype, channels, training):
    norm = make_norm(channels, device, torch.promote_types(dtype, torch.float32)).train(training)
    check(activations((3, channels, 7, 9), device, dtype), norm, activation=activation)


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


@pytest.mark.parametrize("activation", ["silu", "mish"])
def test_smooth_activations_over_the_whole_range(device, activation):
    z = torch.cat([torch.linspace(-110, 110, 4396), torch.tensor([-65504, -0.0, 65504, torch.nan])])
    x, exact = z.view(1, 1100, 1, 4).permute(0, 3, 1, 2).to(device).requires_grad_(), z.double().requires_grad_()
    output = bias_act_(x, torch.zeros(4, device=device), activation=activation)
    exact_output = activate(exact, activation)
    ours = (output, *torch.autograd.grad(output.sum(), x))
    for actual, wanted in zip(ours, (exact_output, *torch.autograd.grad(exact_output.sum(), exact)), strict=True):
        actual = actual.permute(0, 2, 3, 1).flatten().cpu().double()
        torch.testing.assert_close(actual, wanted, rtol=1e-6, atol=2e-7, equal_nan=True)


@pytest.mark.parametrize("first", [0.0, 300.0])
def test_variance_of_long_runs_with_an_outlier_first(device, first):
    x, norm = activations((1, 4, 700, 700), device, mean=3), make_norm(4, device, momentum=1.0)
    x.detach()[0, :, 0, 0] = first
    batch_norm_act(x, norm)
    assert_close(norm.running_var, x.cpu().double().var((0, 2, 3)), 2e-6)
    assert_close(norm.running_mean, x.cpu().double().mean((0, 2, 3)), 2e-5 if first else 2e-7)


@pytest.mark.parametrize(("channels", "before", "after"), [(16, 8, 8), (16, 3, 5), (5, 0, 2)])
def test_slices_of_channels_are_read_in_place(device, channels, before, after):
    x, norm = activations((2, channels, 9, 7), device, torch.bfloat16), make_norm(channels, device)
    wide = activations((2, before + channels + after, 9, 7), device, torch.bfloat16).detach()
    sliced = wide[:, before : before + channels]
    assert norm_act._with_pitch(sliced)[0] is sliced
    results = []
    for other in (sliced, sliced.contiguous()):
        output = batch_norm_act(x, norm, residual=other, activation="silu")
        results.append((output, torch.autograd.grad(output, x, other)))
    torch.testing.assert_close(*results)


def test_writing_in_place_raises_the_version(device):
    source, norm = activations((2, 4, 3, 3), device), make_norm(4, device)
    saved = source.exp()
    with torch.no_grad():
        bias_act_(saved, norm.bias)
    frozen = batch_norm_act(source, norm.eval())
    versions = [buffer._version for buffer in norm.buffers()]
    batch_norm_act(source, norm.train())
    assert all(buffer._version > version for buffer, version in zip(norm.buffers(), versions, strict=True))
    for stale in (saved, frozen):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.sum().backward()


def test_inference_tensors_are_written_in_place():
    with torch.inference_mode():
        x, norm = -torch.ones(2, 4, 3, 3), nn.BatchNorm2d(4)
        assert bias_act_(x, torch.zeros(4), 0.5).eq(-0.5).all()
        batch_norm_act(x, norm)
    assert norm.num_batches_tracked == 1


def test_lazily_negated_inputs():
    x = torch.randn(2, 4, 3, 3, dtype=torch.complex64).conj().imag
    bias = torch.randn(1, dtype=torch.complex64).conj().imag
    exact = leaky_relu(x[:, :1] + bias, 0.1) + x[:, 1:2]
    torch.testing.assert_close(bias_act_(x[:, :1], bias, 0.1, x[:, 1:2]), exact)


def test_a_pruned_norm():
    x, norm = activations((2, 4, 3, 3), "cpu"), prune.l1_unstructured(make_norm(4, "cpu"), "weight", 0.5)
    torch.testing.assert_close(batch_norm_act(x, norm), leaky_relu(norm(x), 0.1))


def test_two_launches_each_way(pretend_gpu):
    x, norm = activations((2, 200, 9, 9), "cuda"), make_norm(200, "cuda", momentum=None)
    upstream = torch.ones_like(x)
    with pretend_gpu.counting() as counts:
        torch.autograd.grad(batch_norm_act(x, norm), [x, *norm.parameters()], upstream)
    assert counts.operations == {"yolo_cuda batch_norm_act": 2, "yolo_cuda batch_norm_act_backward": 2}
    assert not counts.syncs


def test_captured_and_surplus_streams_get_cleared_counters(emulated_module):
    memory, x = emulator.GuardedMemory(), activations((1, 4, 50, 50), "cpu")
    exact = leaky_relu(nn.BatchNorm2d(4)(x), 0.1)
    with emulator.using(emulated_module), pytest.MonkeyPatch.context() as patch:
        for stream in (0, 1, *range(2, 140, 2)):  # the emulator takes odd streams for captured ones
            patch.setattr(native, "where", lambda _, stream=stream: (0, stream, memory.scratch))
            torch.testing.assert_close(batch_norm_act(x, nn.BatchNorm2d(4)), exact)
    memory.check()


def test_opcheck(hardware):
    x, channel = activations((2, 8, 3, 3), hardware).detach(), torch.rand(8, device=hardware)
    layer, running = (channel, channel, 1e-5, "silu", 0.1), (channel.clone(), channel.clone(), channel[0].long(), 0.1)
    cases = [
        (norm_act._batch_norm_act, x, *layer, x, *running, channel.repeat(2, 1)),
        (norm_act._batch_norm_act_backward, x, *layer, channel.repeat(2, 1), x),
        (norm_act._norm_act, x, *layer, channel, channel, x),
        (norm_act._norm_act_backward, x, None, *layer[1:], None, None, x),
        (norm_act._bias_act_, x.clone(), channel, "leaky", 0.1, x),
    ]
    for operator, *arguments in cases:
        assert set(torch.library.opcheck(operator.registered, tuple(arguments)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("training", [True, False])
def test_an_exported_layer_keeps_its_gradient(training):
    class Layer(nn.BatchNorm2d):
        def forward(self, x):
            return batch_norm_act(x, self, activation="mish")

    x, layer = activations((2, 4, 3, 3), "cpu"), Layer(4).train(training)
    exported = torch.export.export(copy.deepcopy(layer), (x,)).module()
    torch.testing.assert_close(*(torch.autograd.grad(module(x).sum(), x) for module in (exported, layer)))


def test_refusals():
    x = torch.zeros(2, 4, 3, 3)
    with pytest.raises(ValueError, match=r"expected contiguous \[4\]"):
        batch_norm_act(x, nn.BatchNorm2d(5), 0.1)
    with pytest.raises(ValueError, match="residual"):
        batch_norm_act(x, nn.BatchNorm2d(4), 0.1, x[:1])
    with pytest.raises(ValueError, match="more than one value"):
        batch_norm_act(x[:1, :, :1, :1], nn.BatchNorm2d(4), 0.1)
    with pytest.raises(ValueError, match="activation must be one of"):
        batch_norm_act(x, nn.BatchNorm2d(4), activation="gelu")
    with pytest.raises(TypeError, match="SyncBatchNorm"):
        batch_norm_act(x, nn.SyncBatchNorm(4), 0.1)
