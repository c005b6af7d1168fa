import re

import torch

from tests.models.support import ZOO_WEIGHTS
from yolo_cuda.engine.diagnostics import demo

ZOO = ("--weights", ZOO_WEIGHTS, "--device", "cpu")


def test_the_demo_learns_its_shapes(command, tmp_path, monkeypatch):
    monkeypatch.setattr(demo, "_SECONDS_OF_TIMING", 0)
    monkeypatch.setattr(demo, "_BATCH", 1)
    monkeypatch.setattr(demo, "EPOCHS", 5)
    output = command("demo")
    assert len(re.findall(r" yes ", output)) == 4
    assert float(re.search(r"^all +\d+ +\S+ +(\S+)", output, re.M)[1]) >= 0.9
    assert (tmp_path / "runs/demo/predictions.jpg").is_file()


def test_the_demo_notices_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr(demo, "_time", lambda *_: 1.0)
    monkeypatch.setattr(demo, "_BATCH", 1)
    monkeypatch.setattr(demo.ops, "nms", lambda *args: demo.reference.nms(*args)[:-1])
    assert [each.agrees for each in demo.check_kernels(torch.device("cpu"))] == [True, True, True, False]


def test_info_tries_the_kernels(run):
    status, out, _ = run("info")
    assert status == 0
    assert "kernels run and match the reference" in out
    assert "built with" in out


def test_info_counts_as_darknet_does(run, darknet):
    out = run("info", "--weights", darknet / "yolov3-tiny.weights")[1]
    assert "8,852,366 parameters, 5.56 GFLOPs at 416x416" in out
    assert "255x26x26" in out


def test_info_writes_a_graph_for_tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    assert run("info", *ZOO, "--tensorboard", "board")[0] == 0
    assert sum("convolution" in node.op for node in EventAccumulator("board").Reload().Graph().node) == 8
