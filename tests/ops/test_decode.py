import pytest
import torch

import yolo_cuda as yc
from tests.cases import DTYPES, GOLDEN, LAYOUTS, as_float64, assert_grads_close, load_golden, make_heads, small_spec


def check_decode(heads, spec):
    exact_heads = as_float64(heads)
    rows, exact = yc.decode(heads, spec), yc.reference.decode(exact_heads, spec)
    wide = heads[0].dtype == torch.float64
    assert rows.dtype == (torch.float64 if wide else torch.float32)
    rows64 = rows.cpu().double()
    torch.testing.assert_close(rows64[..., 2:], exact[..., 2:], rtol=1e-12 if wide else 2e-6, atol=0)
    torch.testing.assert_close(
        rows64[..., :2], exact[..., :2], rtol=1e-12 if wide else 2e-6, atol=1e-12 if wide else 1e-5
    )
    upstream = torch.randn(rows.shape) / 8
    grads = torch.autograd.grad(rows, heads, upstream.to(rows))
    assert_grads_close(grads, torch.autograd.grad(exact, exact_heads, upstream.double()))
    return grads


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_layouts_and_dtypes(device, dtype, layout):
    spec = small_spec()
    heads = make_heads(spec, device=device, dtype=dtype, layout=layout, grad=True)
    for head, grad in zip(heads, check_decode(heads, spec), strict=True):
        assert grad.dtype == dtype
        assert layout == "sliced" or grad.stride() == head.stride()


@pytest.mark.parametrize("variant", [{"scale_xy": 2.0, "wh": "square"}, {"scale_xy": (1.05, 1.1, 1.2)}])
def test_variants(device, variant):
    spec = small_spec(**variant)
    check_decode(make_heads(spec, device=device, grad=True), spec)


@pytest.mark.parametrize("layout", ["nchw", "channels_last"])
@pytest.mark.parametrize(
    ("classes", "width"),
    [
        *[(1, 1), (1, 255), (1, 256), (1, 257), (80, 63), (80, 64), (80, 65), (80, 129)],
        *[(27, 129), (82, 65), (83, 65), (171, 33), (172, 65), (1203, 67)],  # padded, widest and split rows
    ],
)
def test_sizes_around_tile_edges(device, classes, width, layout):
    spec = yc.HeadSpec([[(3, 5)]], [1], classes)
    check_decode(make_heads(spec, size=(1, width), device=device, layout=layout, grad=True), spec)


def test_five_heads_with_many_and_unequal_anchors(device):
    anchors = [(torch.rand(count, 2) + 1).tolist() for count in (1, 2, 17, 300, 4)]
    spec = yc.HeadSpec(anchors, (4, 8, 16, 32, 64), 2)
    check_decode(make_heads(spec, batch=1, size=(64, 64), device=device, grad=True), spec)


@pytest.mark.parametrize("name", GOLDEN)
def test_golden(device, name):
    spec, heads, data = load_golden(name, device)
    rows = yc.decode([head[:1] for head in heads], spec)[0]
    torch.testing.assert_close(rows.cpu().double(), data["decoded0"].double(), rtol=1e-5, atol=1e-7)


def test_gradcheck(device):
    spec = yc.HeadSpec([[(3, 5), (4, 2)]], [8], 1, scale_xy=1.2)
    heads = make_heads(spec, batch=1, size=(8, 16), device=device, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(lambda *heads: yc.decode(heads, spec), heads)


def test_size_logits_are_clamped_but_nan_stays(device):
    spec = yc.HeadSpec([[(2, 2)]], [8], 1)
    logits = torch.tensor([-torch.inf, -1e4, -15, 15, 16, 1e4, torch.inf, torch.nan])
    head = logits.expand(1, 6, 1, -1).to(device).requires_grad_()
    rows = yc.decode([head], spec)
    torch.testing.assert_close(rows, yc.reference.decode([head], spec), equal_nan=True)
    (grad,) = torch.autograd.grad(rows.sum(), head)
    assert (grad[0, 2, 0] != 0).tolist() == [False, False, True, True, False, False, False, True]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_half_value_is_read_and_rounded_as_torch_does(device, dtype):
    spec = yc.HeadSpec([[(1, 1)]], [1], 11)
    head = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, 1, 1, -1, 16).to(device).requires_grad_()
    single = head.detach().float().requires_grad_()
    rows, single_rows = yc.decode([head], spec), yc.decode([single], spec)
    torch.testing.assert_close(rows, single_rows, rtol=0, atol=0, equal_nan=True)
    upstream = (torch.randn(rows.shape) * 2.0 ** torch.randint(-26, 20, rows.shape)).to(device)
    (grad,), (single_grad,) = (
        torch.autograd.grad(rows, head, upstream),
        torch.autograd.grad(single_rows, single, upstream),
    )
    torch.testing.assert_close(grad, single_grad.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_empty_batch(device):
    spec = small_spec()
    heads = make_heads(spec, batch=0, device=device, grad=True)
    check_decode(heads, spec)
    assert yc.decode(heads, spec).shape == (0, 378, 8)
