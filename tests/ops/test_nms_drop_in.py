"""What else torchvision's nms and batched_nms do: TorchScript, ONNX, unusual input and forked children."""

import io
import subprocess
import sys

import pytest
import torch

import yolo_cuda as yc
from tests.cases import make_boxes, make_heads, small_spec
from tests.rotated_cases import make_rotated_boxes
from yolo_cuda.common.suppression import RowFormat, SelectionOptions
from yolo_cuda.ops import postprocessing, suppression

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
MODULES = pytest.mark.parametrize("module", [yc, yc.reference], ids=["kernels", "reference"])


class Head(torch.nn.Module):
    def forward(self, boxes, scores, idxs):
        keep = yc.nms(boxes, scores, 0.5)
        return keep, yc.batched_nms(boxes, scores, idxs, 0.25), torch.ones(keep.shape[0])


def make_inputs(count):
    """With negative coordinates and classes far apart, which offsets would not separate."""
    boxes, scores = make_boxes(count)
    return boxes - 900, scores.round(decimals=2) - 0.5, torch.randint(-1, 3, (count,)).int() * 10**7


@pytest.mark.parametrize(
    "capture", [torch.jit.script, lambda head: torch.jit.trace(head, make_inputs(9))], ids=["script", "trace"]
)
def test_torchscript(capture):
    file = io.BytesIO()
    torch.jit.save(capture(Head()), file)
    loaded = torch.jit.load(io.BytesIO(file.getvalue()))
    for inputs in map(make_inputs, (200, 0)):
        torch.testing.assert_close(loaded(*inputs), Head()(*inputs))
    with pytest.raises(RuntimeError, match="one for each box"):
        loaded(torch.zeros(9, 4), torch.zeros(3), torch.zeros(9))


def test_scripted_diou_and_rotated_nms():
    boxes, scores = make_boxes(100)
    assert torch.equal(torch.jit.script(yc.nms)(boxes, scores, 0.5, 0.6), yc.nms(boxes, scores, 0.5, 0.6))
    arguments = (*make_rotated_boxes(100), 0.5)
    assert torch.equal(torch.jit.script(suppression.nms_rotated)(*arguments), suppression.nms_rotated(*arguments))


@pytest.mark.parametrize("route", ["trace", "script", "export", "exported earlier"])
def test_onnx(route, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    names, head, example = ["boxes", "scores", "idxs"], Head().eval(), make_inputs(9)
    if route in ("trace", "script"):
        options = {"dynamo": False, "dynamic_axes": {name: {0: "count"} for name in names}}
        head = torch.jit.script(head) if route == "script" else head
    else:
        pytest.importorskip("onnxscript")
        options = {"dynamic_shapes": [{0: torch.export.Dim.DYNAMIC}] * 3}
        head = torch.export.export(head, example, **options) if route == "exported earlier" else head
    torch.onnx.export(head, example, tmp_path / "head.onnx", input_names=names, **options)
    session = runtime.InferenceSession(tmp_path / "head.onnx")
    for inputs in map(make_inputs, (300, 1, 0)):
        found = session.run(None, {name: value.numpy() for name, value in zip(names, inputs, strict=True)})
        assert [each.tolist() for each in found] == [each.tolist() for each in Head()(*inputs)]


def test_onnx_refuses_diou():
    pytest.importorskip("onnx")

    class DiouHead(torch.nn.Module):
        def forward(self, boxes, scores):
            return yc.nms(boxes, scores, 0.5, diou_beta=0.6)

    with pytest.raises(ValueError, match="has no DIoU"):
        torch.onnx.export(DiouHead(), make_boxes(9), io.BytesIO(), dynamo=False)


def test_opcheck(hardware):
    spec, options = small_spec(), SelectionOptions(0.25, 0.45, 0.6, False, False, (0, 1))
    heads = make_heads(spec, device=hardware)
    for operator, *arguments in [
        (suppression._nms, *make_boxes(50, device=hardware), None, 0.5, None),
        (suppression._nms_rotated, *make_rotated_boxes(50, device=hardware), None, 0.5),
        (postprocessing._postprocess, heads, 10, spec, options),
        (postprocessing._select_rows, yc.decode(heads, spec), 10, 30000, 3, RowFormat(), options),
    ]:
        results = torch.library.opcheck(operator.registered, tuple(operator.flatten(*arguments)))
        assert set(results.values()) == {"SUCCESS"}


@MODULES
def test_no_boxes_in_any_form(module):
    nothing = torch.tensor([])
    for keep in (
        module.nms(nothing, nothing, 0.5),
        module.batched_nms(nothing, nothing, nothing, 0.5),
        module.batched_nms(nothing.long(), None, None, None),
    ):
        torch.testing.assert_close(keep, torch.zeros(0, dtype=torch.int64))


@MODULES
@pytest.mark.parametrize("shapes", [[(4,), (3,)], [(3, 5), (3,)], [(3, 4), (3, 2)], [(3, 4), (4,)]], ids=str)
def test_wrong_shapes_raise_torchvisions_type_of_error(module, shapes):
    with pytest.raises(RuntimeError, match="has shape"):
        module.nms(*map(torch.rand, shapes), 0.5)


@MODULES
@pytest.mark.filterwarnings("ignore:.*quantize")
def test_quantised_input(module):
    boxes, scores = make_boxes(300)
    boxes = torch.quantize_per_tensor(boxes, 4, 50, torch.quint8)
    scores = torch.quantize_per_tensor(scores, 1 / 128, -9, torch.qint8)
    assert torch.equal(module.nms(boxes, scores, 0.5), module.nms(boxes.dequantize(), scores.dequantize(), 0.5))


FORKING = """
import os, signal, sys, torch

def suppress():
    import yolo_cuda as yc
    corner = torch.arange(6000.0).view(-1, 2)
    return len(yc.batched_nms(torch.cat((corner, corner + 1), 1), corner[:, 0], torch.arange(3000) % 20, 0.5))

def in_child():
    if os.fork() == 0:
        signal.alarm(60)
        os._exit(suppress() != 3000)
    return os.wait()[1]

torch.set_num_threads(2)
torch.ones(1_000_000).exp()  # starts torch's threads
before_import = in_child()
suppress()
sys.exit(f"{before_import} {in_child()}")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux builds use OpenMP")
def test_forked_children_do_not_wait_for_their_parents_threads():
    run = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, text=True, check=False)
    assert run.stderr.splitlines()[-1] == "0 0"
