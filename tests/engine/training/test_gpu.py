"""Whole runs with `device="cuda"`, on the pretend GPU where there is no real one."""

import signal

import pytest
import torch

import yolo_cuda as yc
from tests.engine.training.test_resume import assert_same_run, interrupt
from yolo_cuda.engine.evaluation import photos
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.loop import Loop

pytestmark = pytest.mark.usefixtures("no_pictures")


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_run_validates_stops_and_resumes(precision, quick_pretend_gpu, shapes, flags, tmp_path, monkeypatch):
    flags = flags | {"device": "cuda:1", "precision": precision, "epochs": 2, "accumulate": 1, "batch": 8}
    seeds = dict(quick_pretend_gpu.seeds)
    interrupt(monkeypatch, 0, signal.SIGINT, shapes, out=tmp_path / "broken", **flags)
    yc.train(shapes, out=tmp_path / "broken", resume=True, **flags)
    assert_same_run(tmp_path / "broken", yc.train(shapes, out=tmp_path / "whole", **flags).out)
    assert quick_pretend_gpu.seeds == seeds


def test_the_host_waits_only_between_epochs_and_decodes_photos_once(pretend_gpu, shapes, flags, tmp_path, monkeypatch):
    pause, read, syncs, decoded = Loop._pause, photos.read_photo, [], []

    def counted_pause(self, ends_epoch):
        syncs.append(counts.syncs.total())
        pause(self, ends_epoch)
        syncs.append(counts.syncs.total())

    monkeypatch.setattr(Loop, "_pause", counted_pause)
    monkeypatch.setattr(photos, "read_photo", lambda path: decoded.append(path) or read(path))
    with pretend_gpu.counting() as counts:
        yc.train(shapes, out=tmp_path, **flags | {"device": "cuda", "epochs": 2, "size": 32})
    assert syncs[2] == syncs[1] > syncs[0], counts.syncs
    assert len(decoded) == 2 * 5  # for the epochs, and for the report


def test_float32_is_not_tf32(quick_pretend_gpu, shapes, flags, tmp_path, monkeypatch):
    step, seen, before = Learner.step, set(), torch.backends.cudnn.conv.fp32_precision
    monkeypatch.setattr(
        Learner, "step", lambda *args: seen.add(torch.backends.cudnn.conv.fp32_precision) or step(*args)
    )
    yc.train(shapes, out=tmp_path, **flags | {"device": "cuda", "precision": "float32", "epochs": 1})
    assert (seen, torch.backends.cudnn.conv.fp32_precision) == ({"ieee"}, before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_run_on_a_gpu_learns(precision, shapes, flags, tmp_path):
    result = yc.train(shapes, out=tmp_path, precision=precision, **flags | {"device": "cuda", "epochs": 30})
    assert result.history[-1]["obj"] < 0.7 * result.history[0]["obj"]


@pytest.mark.slow
@pytest.mark.parametrize("real_device", ["cuda"], indirect=True)
def test_fine_tuning_on_blood_cells(real_device, real_data, tmp_path, monkeypatch):
    data, weights = real_data / "bccd", real_data / "darknet/yolov3-tiny.weights"
    interrupt(monkeypatch, 15, signal.SIGINT, data, out=tmp_path, weights=weights, epochs=4, size=224, device="cuda")
    result = yc.train(data, out=tmp_path, resume=True, device="cuda")
    assert result.metrics["AP50"] == yc.evaluate(result.best, data, device="cuda")["AP50"] > 0.4
