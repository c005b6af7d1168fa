import re

import pytest
import torch

from tests.models.support import ZOO_WEIGHTS
from yolo_cuda import ops, reference
from yolo_cuda.cli import diagnostics
from yolo_cuda.engine.diagnostics import demo, self_check

ZOO = ("--weights", ZOO_WEIGHTS, "--device", "cpu")


@pytest.fixture
def short_demo(monkeypatch):
    monkeypatch.setattr(self_check, "_time", lambda call, _: call() and 1.0)
    monkeypatch.setattr(diagnostics, "_DEMO_BATCH", 1)
    monkeypatch.setattr(diagnostics, "_DEMO_SIDE", 96)
    monkeypatch.setattr(demo, "EPOCHS", 5)


def test_the_demo_runs_on_a_gpu(quick_pretend_gpu, short_demo, command, monkeypatch):
    monkeypatch.setattr(demo, "PHOTOS", {"train": 8, "val": 2})
    output = command("demo")
    assert "reference on cuda:0" in output
    assert len(re.findall(r" yes ", output)) == 15
    assert "saved runs/demo/best.safetensors" in output


def test_the_demo_learns_its_shapes(short_demo, command, tmp_path):
    output = command("demo")
    assert len(re.findall(r" yes ", output)) == 15
    assert float(re.search(r"^all +\d+ +\S+ +(\S+)", output, re.M)[1]) >= 0.9
    assert (tmp_path / "runs/demo/predictions.jpg").is_file()


def test_a_wrong_kernel_is_named(command, monkeypatch):
    def refuse(*_):
        raise RuntimeError("CUDA error: no kernel image")

    monkeypatch.setattr(ops, "batched_nms", lambda *args: reference.batched_nms(*args)[:-1])
    monkeypatch.setattr(ops, "postprocess", refuse)
    monkeypatch.setattr(diagnostics, "_DEMO_SIDE", 32)
    lines = [line.strip() for line in command("info", "--device", "cpu", status=1).splitlines() if line[0] == " "]
    assert lines == [
        "postprocess: does not run: CUDA error: no kernel image",
        "batched_nms, 1,500 boxes: differs from the reference",
    ]
    assert "batched_nms, 1,500 boxes differs" in command("demo", "--device", "cpu", status=1)


def test_info_tries_the_kernels_on_each_device(gpu, run):
    status, out, _ = run("info")
    assert status == 0
    assert out.count("kernels run and match the reference") == 1 + torch.cuda.device_count()
    assert "built with" in out


def test_info_counts_as_darknet_does(run, darknet):
    out = run("info", "--weights", darknet / "yolov3-tiny.weights")[1]
    assert "8,852,366 parameters, 5.56 GFLOPs at 416x416" in out
    assert "255x26x26" in out


def test_info_writes_a_graph_for_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert run("info", *ZOO, "--tensorboard", "board")[0] == 0
    assert sum("convolution" in node.op for node in EventAccumulator("board").Reload().Graph().node) == 8
