"""`patch`. The YOLO packages change a process when imported, so the checks in hosted/ run in one of their own."""

import inspect
import io
import os
import subprocess
import sys

import pytest
import torch

from tests import peers
from tests.cases import make_boxes
from tests.conftest import ROOT
from yolo_cuda.compat.patching import patch, unpatch


@pytest.mark.parametrize(
    "release", [peers.LATEST, *(pytest.param(older, marks=pytest.mark.slow) for older in peers.RELEASES[:-1])]
)
def test_in_the_real_packages(release, request):
    peers.find("ultralytics", release)
    files = ["in_ultralytics.py", *(["in_anchor_based.py"] if release == peers.LATEST else [])]
    options = ["-q", "--tb=short", "-pno:cacheprovider", *(["--slow"] if request.config.getoption("--slow") else [])]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *(f"tests/compat/hosted/{file}" for file in files)],
        cwd=ROOT,
        env=os.environ | {"YOLO_CUDA_PEER_RELEASE": release},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    if " passed" not in result.stdout:
        pytest.skip(result.stdout)


@pytest.fixture
def torchvision():
    yield pytest.importorskip("torchvision")
    unpatch()


def test_torchvision_is_replaced_under_every_name_and_put_back(torchvision, capsys, monkeypatch):
    originals = torchvision.ops.nms, torchvision.ops.batched_nms
    monkeypatch.setitem(globals(), "renamed_nms", originals[0])
    random_state = torch.get_rng_state()
    with patch("torchvision") as report:
        assert capsys.readouterr() == ("", "yolo_cuda: In torchvision, replaced nms, batched_nms.\n")
        assert torch.equal(torch.get_rng_state(), random_state)
        assert patch("torchvision", verbose=False).replaced == {"torchvision": ["nms", "batched_nms"]}
        assert globals()["renamed_nms"] is torchvision.ops.nms is torchvision.ops.boxes.nms
        assert torchvision.ops.nms.__wrapped__ is originals[0]
        assert inspect.signature(torchvision.ops.batched_nms) == inspect.signature(originals[1])
    assert (torchvision.ops.nms, torchvision.ops.boxes.batched_nms) == originals
    assert globals()["renamed_nms"] is originals[0]
    assert not report.replaced
    assert not any("yolo_cuda" in type(finder).__module__ for finder in sys.meta_path)


def test_torchvision_gives_its_own_results_on_our_kernels(torchvision, monkeypatch):
    boxes, scores = make_boxes(300)
    on_the_threshold = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 6]]), torch.tensor([2.0, 1])

    def results():
        batched = torchvision.ops.batched_nms(boxes=boxes, scores=scores, idxs=torch.arange(300) % 4, iou_threshold=0.3)
        return torchvision.ops.nms(boxes, scores, 0.5), batched, torchvision.ops.nms(*on_the_threshold, 0.6)

    expected = results()
    patch("torchvision")
    monkeypatch.setattr(torch.ops.torchvision, "nms", None)
    torch.testing.assert_close(results(), expected)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_scripts_and_traces_hold_the_original(torchvision):
    patch("torchvision")
    boxes, scores = make_boxes(20)

    def suppress(boxes, scores):
        return torchvision.ops.nms(boxes, scores, 0.5)

    for function in (torch.jit.script(torchvision.ops.batched_nms), torch.jit.trace(suppress, (boxes, scores))):
        assert "torchvision::nms" in str(function.inlined_graph)
        assert "yolo_cuda::" not in str(function.inlined_graph)
        torch.jit.save(function, io.BytesIO())


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_nothing_is_compared_inside_a_trace(torchvision):
    def double(x):
        assert "kept its nms, batched_nms, imported during a trace" in str(patch("torchvision"))
        return 2 * x

    assert "nms" not in str(torch.jit.trace(double, torch.ones(1), check_trace=False).graph)


def test_wrong_input_gets_the_original_error(torchvision, capsys):
    patch("torchvision", verbose=False)
    with pytest.raises(RuntimeError, match="boxes should have 4 elements"):
        torchvision.ops.nms(torch.rand(3, 5), torch.rand(3), 0.5)
    assert not patch("torchvision", verbose=False).kept
    assert capsys.readouterr() == ("", "")


def test_a_piece_that_differs_or_fails_is_kept(torchvision, monkeypatch):
    monkeypatch.setattr(torchvision.ops.boxes, "nms", keep_all := lambda boxes, scores, _: scores.argsort())
    monkeypatch.delattr(torchvision.ops.boxes, "batched_nms")
    line = str(patch("torchvision"))
    assert (
        "replaced nothing, and kept its nms, whose results differ from ours; its batched_nms, which could not" in line
    )
    assert torchvision.ops.boxes.nms is keep_all


def test_an_unknown_package_is_named():
    with pytest.raises(ValueError, match="cannot patch 'detectron2'; the packages are ultralytics, yolov5"):
        patch("detectron2")
