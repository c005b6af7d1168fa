"""Whatever goes wrong in a run, the user learns what to do next and loses nothing."""

import csv
import math
import shutil
import threading

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import yolo_cuda as yc
from yolo_cuda.engine.training import saver
from yolo_cuda.engine.training.folder import RunFolder
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.weights import read_checkpoint


@pytest.fixture
def before_step(monkeypatch, no_pictures):
    """Calls a function of the step's number and batches before each step. It may return other batches."""

    def install(action):
        step = Learner.step
        monkeypatch.setattr(
            Learner, "step", lambda self, batches, n, lr: step(self, action(n, batches) or batches, n, lr)
        )

    return install


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_too_little_memory_gives_advice_that_is_accepted(allocate, before_step, shapes, flags, tmp_path):
    shortage = [allocate]
    before_step(lambda number, _: shortage.pop()() if number == 3 and shortage else None)
    with pytest.raises(yc.InputError, match="too little memory for batch 4; try --batch 2 --accumulate 4"):
        yc.train(shapes, out=tmp_path, **flags)
    best = (tmp_path / "best.safetensors").read_bytes()
    yc.train(shapes, out=tmp_path, **flags | {"batch": 2, "accumulate": 4, "epochs": 1})
    assert (tmp_path / "failed/best.safetensors").read_bytes() == best
    with pytest.raises(yc.InputError, match="from an earlier run"):
        yc.train(shapes, out=tmp_path, **flags)


def test_a_run_that_was_killed_before_its_first_save_is_no_obstacle(before_step, shapes, flags, tmp_path):
    before_step(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        yc.train(shapes, out=tmp_path, **flags)
    assert RunFolder(tmp_path).make_room() == tmp_path / "failed"


def test_skipped_steps_are_reported(before_step, shapes, flags, tmp_path, capsys):
    def spoil(number, batches):
        return (batch._replace(images=batch.images * math.inf) for batch in batches) if number < 2 else None

    before_step(spoil)
    yc.train(shapes, out=tmp_path, **flags | {"epochs": 2})
    assert capsys.readouterr().err.count("2 of 3 steps skipped") == 1
    with (tmp_path / "results.csv").open() as file:
        assert [row["skipped_steps"] for row in csv.DictReader(file)] == ["2", "0"]


@pytest.mark.parametrize("blocked", [False, True])
def test_losing_the_tensorboard_folder_does_not_end_a_run(blocked, before_step, shapes, flags, tmp_path, capsys):
    events = RunFolder(tmp_path).events

    def remove(number, _):
        if number == 4:
            shutil.rmtree(events)
            if blocked:
                events.touch()

    before_step(remove)
    assert len(yc.train(shapes, out=tmp_path, **flags).history) == 3
    assert capsys.readouterr().err.count("without TensorBoard") == blocked
    if not blocked:
        assert [event.step for event in EventAccumulator(str(events)).Reload().Scalars("val/AP")] == [1, 2, 3]


def test_a_run_resumed_at_its_very_end_gets_all_its_files(unbroken, shapes, tmp_path):
    shutil.copy(unbroken.last, tmp_path)
    yc.train(shapes, out=tmp_path, resume=True, device="cpu")
    missing = {path.name for path in unbroken.out.iterdir()} - {path.name for path in tmp_path.iterdir()}
    assert missing == {"batch.jpg", "tensorboard"}  # these show the steps themselves


def test_a_gpu_trains_on_while_the_newest_best_and_then_last_are_written(gpu, unbroken, tmp_path, monkeypatch):
    disk_is_ready, written, write = threading.Event(), [], saver.write_checkpoint

    def slow_write(path, model, tensors, metadata):
        assert disk_is_ready.wait(60)
        written.append((path.stem, metadata["epoch"]))
        write(path, model, tensors, metadata)

    monkeypatch.setattr(saver, "write_checkpoint", slow_write)
    model, files = yc.load(unbroken.best, device=gpu).requires_grad_(False), saver.Saver(RunFolder(tmp_path), gpu)
    files.save_last(model, {}, {"epoch": 0})
    assert not files.is_last_due(ends_epoch=True)
    for epoch in (1, 2, 3):
        model.blocks[0].conv.weight.fill_(epoch)
        files.save_best(model, {"epoch": epoch})
    files.save_last(model, {}, {"epoch": 3})
    model.blocks[0].conv.weight.fill_(4)
    disk_is_ready.set()
    files.close()
    assert written == [("last", 0), ("best", 3), ("last", 3)]
    assert (read_checkpoint(tmp_path / "best.safetensors").model.blocks[0].conv.weight == 3).all()


def test_last_stays_behind_a_best_that_could_not_be_written(gpu, unbroken, tmp_path):
    (tmp_path / "best.safetensors").mkdir()
    model, files = yc.load(unbroken.best, device=gpu), saver.Saver(RunFolder(tmp_path), gpu)

    def save():
        files.save_best(model, {})
        files.save_last(model, {}, {})
        files.close()

    with pytest.raises(OSError, match=r"best\.safetensors"):
        save()
    assert not (tmp_path / "last.safetensors").exists()
