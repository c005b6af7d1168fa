"""`patch` in ultralytics. The first test is the one that imports it."""

import copy
import pickle
import runpy
import sys
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from tests import peers
from tests.compat.hosted import runs
from tests.task_aligned_cases import make_outputs, make_rows, ultralytics_batch, ultralytics_model, ultralytics_preds
from yolo_cuda.compat.patching import patch, unpatch
from yolo_cuda.compat.patching.nms import example_rows
from yolo_cuda.compat.ultralytics import v8DetectionLoss

SIZE = (192, 256)
SMALL_MODEL = {
    "nc": 3,
    "backbone": [[-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [8, 3, 2]], [-1, 1, "Conv", [16, 3, 2]]],
    "head": [[-1, 1, "C2f", [16]], [-1, 1, "Conv", [16, 3, 2]], [[3, 4], 1, "Detect", ["nc"]]],
}


def test_before_the_import(release, capsys):
    assert "ultralytics" not in sys.modules
    report = patch("ultralytics")
    with torch.inference_mode(), torch.autocast("cpu"):
        import ultralytics.utils.loss  # noqa: F401
    lines = capsys.readouterr().err.splitlines()
    assert lines == ["yolo_cuda: Will patch on import: ultralytics.", str(report)]
    assert report.replaced["ultralytics"][:3] == ["loss", "Conv", "NMS"], lines
    assert "differ" not in lines[1]
    assert ("workers, which run unpatched" in lines[1]) == (release != peers.LATEST)


@pytest.fixture
def loss_module():
    import ultralytics.utils.loss

    return ultralytics.utils.loss


@pytest.fixture
def loss_inputs(release):
    preds = ultralytics_preds(*make_outputs(size=SIZE), SIZE, as_heads=release == "8.3.0")
    targets = make_rows(20, largest=0.4)
    targets[:, 3] = 0.3 + 0.4 * targets[:, 3]
    return preds, ultralytics_batch(targets)


@pytest.fixture
def model():
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(copy.deepcopy(SMALL_MODEL), verbose=False)
    model.args = ultralytics_model().args
    return model.train()


def training_step(model):
    torch.manual_seed(1)
    model, targets = copy.deepcopy(model), make_rows(8, largest=0.4)
    targets[:, 3] = 0.3 + 0.4 * targets[:, 3]
    loss, parts = model({"img": torch.rand(2, 3, *SIZE), **ultralytics_batch(targets)})
    loss.sum().backward()
    grads = torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])
    return loss, parts, grads / grads.abs().max(), model.state_dict()


def assert_step_is_unchanged(model):
    unpatch()
    expected = training_step(model)
    report = patch("ultralytics")
    torch.testing.assert_close(training_step(model), expected, rtol=1e-4, atol=1e-4)
    return report


def test_a_training_step_runs_on_the_kernels_until_it_is_undone(model, kernel_calls):
    assert_step_is_unchanged(model)
    kernel_calls.clear()
    training_step(model)
    assert kernel_calls["batch_norm_act_backward"] == sum(
        isinstance(layer, nn.BatchNorm2d) for layer in model.modules()
    )
    assert kernel_calls["task_aligned_loss_backward"]
    unpatch()
    kernel_calls.clear()
    training_step(model)
    assert not kernel_calls


def test_on_a_gpu_only_the_first_step_syncs(model, quick_pretend_gpu):
    patch("ultralytics")
    device = quick_pretend_gpu.device
    batch = {"img": torch.rand(2, 3, 64, 64, device=device), **ultralytics_batch(make_rows(3, device=device))}
    model.to(device)
    for _ in range(2):
        with quick_pretend_gpu.counting() as counts:
            model(batch)[0].sum().backward()
    assert not counts.syncs


def test_under_autocast(model):
    def loss():
        with torch.autocast("cpu", torch.bfloat16):
            return training_step(model)[0]

    expected = loss()
    report = patch("ultralytics")
    torch.testing.assert_close(loss(), expected, rtol=0.03, atol=0)
    assert "for one use" not in str(report)


class Flattening(nn.Module):
    def forward(self, x):
        return x.view(len(x), -1).view_as(x)


def test_a_layer_that_needs_its_input_contiguous_keeps_the_original(model, monkeypatch):
    model.model[3].cv2 = nn.Sequential(model.model[3].cv2, Flattening())
    assert "Flattening may need contiguous" in str(assert_step_is_unchanged(model))
    monkeypatch.setattr(Flattening, "__module__", "ultralytics.nn.modules.block")
    assert "cannot take channels_last" in str(assert_step_is_unchanged(model))


def test_dropout_drops_the_same_values(model):
    model.model[3].cv2 = nn.Sequential(model.model[3].cv2, nn.Dropout(0.5))
    assert "Dropout" in str(assert_step_is_unchanged(model))


def test_gradients_keep_their_layout_and_can_be_differentiated(model, kernel_calls):
    model.model[1].bn.eval()
    model.model[2].bn.requires_grad_(False)
    torch.manual_seed(1)
    targets = make_rows(8, largest=0.4)
    targets[:, 3] = 0.3 + 0.4 * targets[:, 3]
    batch = {"img": torch.rand(2, 3, *SIZE), **ultralytics_batch(targets)}
    weights = [weight for weight in model.parameters() if weight.requires_grad]

    def derivatives():
        grads = torch.autograd.grad(model(batch)[0].sum(), weights, create_graph=True)
        first = torch.cat([grad.view(-1) for grad in grads])
        second = torch.cat([grad.flatten() for grad in torch.autograd.grad(first.square().sum(), weights)])
        return first / first.abs().max(), second / second.abs().max()

    expected = derivatives()
    patch("ultralytics")
    kernel_calls.clear()
    torch.testing.assert_close(derivatives(), expected, rtol=0, atol=1e-3)
    assert kernel_calls["batch_norm_act"]
    assert kernel_calls["task_aligned_loss"]
    images = batch["img"].requires_grad_()
    assert torch.autograd.grad(model(batch)[0].sum(), images)[0].is_contiguous()


def test_other_activations_frozen_norms_and_hooks(model):
    layers, seen = model.model, []
    layers[0].act, layers[1].act, layers[2].act, layers[4].act = nn.Mish(), nn.LeakyReLU(0.2), nn.GELU(), nn.ReLU()
    layers[1].bn.eval()
    model.to(memory_format=torch.channels_last)
    layers[3].cv1.bn.register_forward_hook(lambda *_: seen.append(True))
    assert "do not fuse BatchNorm2d with GELU" in str(assert_step_is_unchanged(model))
    assert len(seen) == 2


def test_a_norm_or_activation_with_another_forward_still_runs(model, monkeypatch):
    model.model[0].act, model.model[1].bn.forward = nn.Mish(), torch.sin
    model.model[1].bn.requires_grad_(False)
    monkeypatch.setattr(nn.Mish, "forward", lambda _, x: x.sin())
    assert_step_is_unchanged(model)


def test_forward_mode_derivatives_of_a_float64_model(model):
    images = torch.rand(2, *SIZE, 3, dtype=torch.float64).permute(0, 3, 1, 2)
    model.double()

    def losses():
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(images, images.flip(0))
            return forward_ad.unpack_dual(model({"img": dual, **batch})[0]), model({"img": images, **batch})[0]

    batch = ultralytics_batch(torch.tensor([[0, 1, 0.5, 0.5, 0.3, 0.3]]))
    expected = losses()
    patch("ultralytics")
    torch.testing.assert_close(losses(), expected, rtol=1e-4, atol=0)


def test_what_a_program_gets_to_see_keeps_its_layout(release, model):
    patch("ultralytics")
    images, hooked, seen = torch.rand(2, 3, 64, 64), copy.deepcopy(model), []
    hooked(images)
    hooked.model[2].register_forward_hook(lambda layer, inputs, output: seen.append(output))
    hooked(images)
    outputs = model(images) if release == "8.3.0" else model(images)["feats"]
    assert all(tensor.is_contiguous() for tensor in (model.model[0](images), seen[0], *outputs))


def test_pickles_and_traces_do_not_mention_us(model):
    patch("ultralytics")
    model({"img": torch.rand(2, 3, 64, 64), **ultralytics_batch(make_rows(2))})
    assert model.criterion is not None
    assert b"yolo_cuda" not in pickle.dumps(model)
    conv, x = model.model[0].eval(), torch.rand(2, 8, 8, 3).permute(0, 3, 1, 2)
    graphs = [torch.jit.trace(conv, x).inlined_graph, torch.jit.script(conv).inlined_graph]
    assert not any("yolo_cuda::" in str(graph) for graph in graphs)


def test_a_loss_that_was_edited_is_kept(loss_module, monkeypatch):
    original = loss_module.bbox_iou
    monkeypatch.setattr(loss_module, "bbox_iou", lambda a, b, **_: original(a, b, xywh=False, DIoU=True))
    report = patch("ultralytics")
    assert "loss" not in report.replaced["ultralytics"]
    assert "its loss, whose results differ from ours" in str(report)


@pytest.mark.parametrize("change", ["gradient", "attribute", "part", "hook", "method"])
def test_a_loss_that_is_changed_after_patching_is_kept(loss_module, loss_inputs, monkeypatch, change):
    class Shifted(loss_module.v8DetectionLoss):
        def bbox_decode(self, *arguments):
            return super().bbox_decode(*arguments) + 0.1

    report, original = patch("ultralytics"), loss_module.bbox_iou
    criterion = (Shifted if change == "method" else loss_module.v8DetectionLoss)(ultralytics_model())
    if change in ("attribute", "part", "hook"):
        criterion(*loss_inputs)
    if change == "hook":
        criterion.assigner.register_forward_hook(lambda *_: None)
    elif change == "gradient":
        monkeypatch.setattr(loss_module, "bbox_iou", lambda a, *b, **options: original(a.detach(), *b, **options))
    elif change == "attribute":
        criterion.bce.pos_weight = torch.tensor(3.0)
    elif change == "part":
        criterion.bce = nn.MSELoss(reduction="none")
    patched = criterion(*loss_inputs)
    assert "its loss for one use" in str(report)
    unpatch()
    torch.testing.assert_close(patched, criterion(*loss_inputs), rtol=0, atol=0)


def test_the_adapter_follows_the_imported_release(loss_module, loss_inputs, monkeypatch):
    expected = loss_module.v8DetectionLoss(ultralytics_model())(*loss_inputs)
    monkeypatch.setattr(loss_module, "v8DetectionLoss", v8DetectionLoss)
    torch.testing.assert_close(v8DetectionLoss(ultralytics_model())(*loss_inputs), expected, rtol=1e-4, atol=0)


def test_nms_takes_the_release_s_own_positional_arguments(release, kernel_calls):
    from ultralytics import utils

    patch("ultralytics")
    module, rows = utils.ops if release == "8.3.0" else utils.nms, example_rows(3).mT
    arguments = (0.3, 0.5, [1, 2], False, True, *([] if release == peers.LATEST else [()]), 4)
    kernel_calls.clear()
    patched = module.non_max_suppression((rows.clone(), None), *arguments)
    assert kernel_calls["select_rows"] == 1
    module.non_max_suppression(rows.clone(), max_wh=0)
    assert kernel_calls["select_rows"] == 1
    with pytest.raises(AssertionError, match="Invalid Confidence threshold"):
        module.non_max_suppression(rows, 2.0)
    unpatch()
    torch.testing.assert_close(patched, module.non_max_suppression(rows.clone(), *arguments))


class Worker:
    """Stands in for a trainer in the script that starts a multi-GPU worker."""

    def __init__(self, _callbacks, **_):
        self.args, self.model, self.callbacks = SimpleNamespace(), None, _callbacks

    def train(self):
        for callback in self.callbacks["on_train_start"]:
            callback(self)


def test_multi_gpu_workers_patch_themselves(release, loss_module, monkeypatch):
    if release != peers.LATEST:
        pytest.skip("this release does not pass callbacks on")
    pytest.importorskip("cloudpickle")
    from ultralytics.utils import dist

    patch("ultralytics")
    trainer = Worker({"on_train_start": []})
    script = dist.generate_ddp_file(trainer)
    assert trainer.callbacks == {"on_train_start": []}
    unpatch()
    monkeypatch.setattr(sys, "path", sys.path)  # the script sets it
    runpy.run_path(script, run_name="__main__")
    assert hasattr(loss_module.v8DetectionLoss.loss, "__wrapped__")


SLOW_MODELS = ["yolov3-tiny", "yolo11n", "yolo26n", "yolo11n-seg", "yolo11n-pose", "yolo11n-obb"]
SLOW_MODELS += ["yolo26n-seg", "yolo26n-pose", "yolo26n-obb"]


@pytest.mark.parametrize(
    ("name", "epochs"),
    [("yolo11n", 2), *(pytest.param(name, 4, marks=pytest.mark.slow) for name in SLOW_MODELS)],
)
def test_real_runs_follow_the_unpatched_ones(release, real_data, tmp_path, monkeypatch, kernel_calls, name, epochs):
    if release == "8.3.0" and "26" in name:
        pytest.skip("newer than this release")
    pytest.importorskip("pandas" if release == "8.3.0" else "polars")
    monkeypatch.setattr(np, "trapz", np.trapezoid, raising=False)  # 8.3.0 is older than numpy 2
    monkeypatch.chdir(tmp_path)
    data = runs.write_dataset(real_data / "bccd", tmp_path / "data", runs.task_of(name))
    expected = runs.train(name, data, tmp_path / "runs", epochs)
    expected_results = runs.validate_and_predict(expected.checkpoint, data, tmp_path / "unpatched")

    report = patch()
    kernel_calls.clear()
    actual = runs.train(name, data, tmp_path / "runs", epochs)
    torch.testing.assert_close(actual.steps, expected.steps, rtol=2e-3, atol=1e-5)
    assert kernel_calls["batch_norm_act_backward"]
    own_assigner = "obb" in name or ("26n-" in name and release == peers.LATEST)
    is_kept = own_assigner or (release == "8.3.0" and runs.task_of(name) != "detect")
    assert bool(kernel_calls["task_aligned_loss_backward"]) != is_kept, report
    with zipfile.ZipFile(actual.checkpoint) as checkpoint:
        pickled = checkpoint.read(next(name for name in checkpoint.namelist() if name.endswith("data.pkl")))
    assert b"yolo_cuda." not in pickled  # as a module; a path may hold the name

    kernel_calls.clear()
    results = runs.validate_and_predict(expected.checkpoint, data, tmp_path / "patched")
    torch.testing.assert_close(results, expected_results)
    assert any(results[1])
    assert any(len(boxes) for boxes in results[2])
    assert kernel_calls["select_rows"] or "26" in name
    if epochs > 2:
        exported = torch.jit.load(actual.yolo.export(format="torchscript", imgsz=64))
        assert "yolo_cuda::" not in str(exported.inlined_graph)


@pytest.mark.slow
def test_onnx_export_with_nms_and_compiled_training(release, model, tmp_path, monkeypatch):
    from ultralytics import YOLO

    onnx = pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    patch()
    images = torch.rand(2, 3, 64, 64)
    torch.testing.assert_close(
        torch.compile(model, fullgraph=True, backend="eager")(images), model(images), rtol=1e-4, atol=1e-4
    )
    if release != "8.3.0":  # its exporter is older than this torch's
        graph = onnx.load(YOLO("yolo11n.yaml").export(format="onnx", imgsz=64, nms=True, simplify=False)).graph
        assert {node.domain for node in graph.node} == {""}
