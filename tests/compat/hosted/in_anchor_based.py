"""`patch` in yolov5, as a package and as a checkout, and in pytorchyolo."""

import functools
import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

from tests import peers
from tests.cases import make_heads, make_targets, pytorchyolo_model, small_spec, yolov5_model
from yolo_cuda.compat.patching import patch, unpatch
from yolo_cuda.compat.patching.nms import example_rows

SPEC = small_spec()


@pytest.fixture(autouse=True)
def absent_dependencies(monkeypatch):
    """Neither works with today's setuptools and numpy, and the loss and NMS need neither."""
    import packaging.version

    monkeypatch.setitem(sys.modules, "pkg_resources", SimpleNamespace(parse_version=packaging.version.parse))
    monkeypatch.setitem(sys.modules, "imgaug", SimpleNamespace())


def loss_and_gradients(loss, heads, targets):
    total, parts = loss(heads, targets)
    grads = torch.autograd.grad(total, heads, retain_graph=True)
    penalty = sum(grad.square().sum() for grad in torch.autograd.grad(total, heads, create_graph=True))
    return total, parts, grads, torch.autograd.grad(penalty, heads)


def assert_yolov5_follows(loss_module, general, kernel_calls):
    heads, targets, rows = make_heads(SPEC, layout="5d", grad=True), make_targets(SPEC, 9), example_rows(5)
    rows[0, :2] = torch.tensor([[5.0, 5, 10, 10, 1, 1, 0, 0, 0], [5, 3, 10, 6, 1, 0.9, 0, 0, 0]])  # an IoU of 0.6

    def results():
        criterion = loss_module.ComputeLoss(yolov5_model(SPEC, fl_gamma=1.5, cls_pw=2.0), autobalance=True)
        steps = [loss_and_gradients(criterion, heads, targets) for _ in range(2)]
        return steps, criterion.balance, general.non_max_suppression(rows.clone(), 0.1, 0.6, None, False, True)

    kernel_calls.clear()
    patched = results()
    assert kernel_calls["ratio_loss_backward"] >= 2
    assert kernel_calls["select_rows"] == 1
    unpatch()
    kernel_calls.clear()
    torch.testing.assert_close(patched, results(), rtol=1e-4, atol=1e-6)
    assert not kernel_calls


def test_a_yolov5_checkout_that_is_imported_later(tmp_path, monkeypatch, kernel_calls, capsys):
    """A checkout differs from the package in importing `utils` and `models` from the top."""
    for file in peers.find("yolov5").glob("utils/*.py"):
        (tmp_path / "utils").mkdir(exist_ok=True)
        source = file.read_text(encoding="utf-8").replace("from yolov5.", "from ")
        (tmp_path / "utils" / file.name).write_text(source, encoding="utf-8")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    pytest.importorskip("pandas")
    report = patch("yolov5")
    assert capsys.readouterr().err == "yolo_cuda: Will patch on import: yolov5.\n"
    loss_module, general = (importlib.import_module(f"utils.{name}") for name in ("loss", "general"))
    assert (report.replaced, report.kept) == ({"yolov5": ["NMS", "loss"]}, {})
    assert type(general.__loader__).__name__ == "SourceFileLoader"
    assert_yolov5_follows(loss_module, general, kernel_calls)


def test_another_programs_utils_are_left_alone(tmp_path, monkeypatch):
    (tmp_path / "utils").mkdir()
    (tmp_path / "utils" / "loss.py").write_text("class ComputeLoss: ...")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    for name in [name for name in sys.modules if name.partition(".")[0] == "utils"]:
        monkeypatch.delitem(sys.modules, name)
    report = patch("yolov5")
    importlib.import_module("utils.loss")
    assert not report.replaced
    assert not report.kept


def test_the_yolov5_package_and_a_subclass_with_its_own_targets(kernel_calls):
    peers.find("yolov5")
    pytest.importorskip("seaborn")
    from yolov5.utils import general, loss

    class Unmatched(loss.ComputeLoss):
        def build_targets(self, p, targets):
            return super().build_targets(p, targets[:0])

    report = patch("yolov5")
    assert Unmatched(yolov5_model(SPEC))(make_heads(SPEC, layout="5d"), make_targets(SPEC, 9))[1][0] == 0
    assert "Unmatched has its own build_targets" in str(report)
    assert_yolov5_follows(loss, general, kernel_calls)


@pytest.mark.parametrize("quirk", ["one class", "thin boxes"])
def test_a_fork_s_nms_that_differs_on_some_input_is_kept(monkeypatch, quirk):
    peers.find("yolov5")
    pytest.importorskip("seaborn")
    from yolov5.utils import general

    original = general.non_max_suppression

    @functools.wraps(original)
    def forked(prediction, **options):
        if quirk == "thin boxes":
            prediction[..., 4] *= prediction[..., 2] >= 2
        elif prediction.shape[2] == 6:
            prediction[..., 5] = 1
        return original(prediction, **options)

    monkeypatch.setattr(general, "non_max_suppression", forked)
    assert "its NMS, whose results differ from ours" in str(patch("yolov5"))


def test_pytorchyolo(kernel_calls):
    peers.find("pytorchyolo")
    pytest.importorskip("tqdm")
    from pytorchyolo.utils import loss, utils

    model, rows = pytorchyolo_model(SPEC), example_rows(4)
    arguments = make_heads(SPEC, layout="5d", grad=True), make_targets(SPEC, 9)

    def results():
        step = loss_and_gradients(lambda *inputs: loss.compute_loss(*inputs, model), *arguments)
        return step, utils.non_max_suppression(rows.clone())

    expected = results()
    assert patch("pytorchyolo").replaced == {"pytorchyolo": ["NMS", "loss"]}
    kernel_calls.clear()
    torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-6)
    assert kernel_calls["ratio_loss_backward"]
    assert kernel_calls["select_rows"]
