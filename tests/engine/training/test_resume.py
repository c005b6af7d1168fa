import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import yolo_cuda as yc
from tests.conftest import ROOT
from tests.data.samples import write
from tests.engine.training.script import signalling_step
from yolo_cuda.engine.training.learner import Learner
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.weights import read_checkpoint, write_checkpoint

pytestmark = pytest.mark.usefixtures("no_pictures")


def assert_same_run(first, second):
    for name in ("best.safetensors", "last.safetensors"):
        torch.testing.assert_close(*(yc.load(out / name).state_dict() for out in (first, second)), rtol=0, atol=0)
    tables = [(out / "results.csv").read_text().splitlines() for out in (first, second)]
    without_speed = [[line.rpartition(",")[0] for line in table] for table in tables]
    assert without_speed[0] == without_speed[1]


def interrupt(monkeypatch, step, number, *args, **flags):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "step", signalling_step(step, number))
        yc.train(*args, **flags)


@pytest.mark.parametrize(("step", "number"), [(0, signal.SIGINT), (2, signal.SIGTERM), (7, signal.SIGINT)])
def test_a_stopped_run_ends_like_an_unbroken_one(step, number, unbroken, shapes, flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    handler = signal.getsignal(number)
    interrupt(monkeypatch, step, number, shapes, **flags)
    assert signal.getsignal(number) == handler
    assert read_checkpoint("runs/train/last.safetensors").metadata["step"] == step + 1
    assert_same_run(yc.train(shapes, resume=True, device="cpu", workers=1).out, unbroken.out)


def test_dropout_resumes_exactly(shapes, flags, tmp_path, monkeypatch):
    text = flags["model"].read_text().split("[convolutional]")
    text[-2] += "[dropout]\nprobability=0.3\n"
    flags = flags | {"model": write(tmp_path / "dropout.cfg", "[convolutional]".join(text)), "epochs": 1}
    interrupt(monkeypatch, 0, signal.SIGINT, shapes, out=tmp_path / "broken", **flags)
    yc.train(shapes, out=tmp_path / "broken", resume=True, **flags)
    assert_same_run(tmp_path / "broken", yc.train(shapes, out=tmp_path / "whole", **flags).out)


def run_script(launcher, step, signal_name, data, *runs):
    command = [
        *launcher,
        "-m",
        "tests.engine.training.script",
        str(step),
        signal_name,
        str(data),
        json.dumps(runs, default=str),
    ]
    return subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True, timeout=300)


def test_a_killed_run_ends_like_an_unbroken_one(unbroken, shapes, flags, tmp_path):
    assert run_script([], 4, "SIGKILL", shapes, flags | {"out": tmp_path}).returncode == -signal.SIGKILL
    assert read_checkpoint(tmp_path / "last.safetensors").metadata["step"] == 3
    cut_off = write(tmp_path / ".partial-0123abcd.safetensors", "half a checkpoint")
    yc.train(shapes, out=tmp_path, resume=True, **flags)
    assert_same_run(tmp_path, unbroken.out)
    assert not cut_off.exists()


def test_three_processes_train_stop_together_and_resume(shapes, flags, tmp_path):
    """With two, the order of a sum would not matter."""
    flags = flags | {"batch": 6, "accumulate": 2, "epochs": 4}
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=3", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    broken, whole = (flags | {"out": tmp_path / name, "precision": "float32"} for name in ("broken", "whole"))
    done = run_script(torchrun, 4, "SIGINT", shapes, broken, broken | {"resume": True}, whole)
    assert (done.returncode, done.stdout.count("interrupted")) == (0, 3), done.stderr
    assert_same_run(broken["out"], whole["out"])
    # The processes shared the validation photos, and together scored them all.
    last_epoch = read_checkpoint(whole["out"] / "last.safetensors").metadata["history"][-1]
    alone = yc.evaluate(whole["out"] / "last.safetensors", shapes, device="cpu")
    assert last_epoch["AP"] == pytest.approx(alone["AP"], rel=1e-3)
    assert alone["AP"] > 0


def test_resuming_refuses_other_settings_data_and_checkpoints(unbroken, shapes, tmp_path):
    out = shutil.copytree(unbroken.out, tmp_path / "run")
    data = shutil.copytree(shapes.parent, tmp_path / "moved")
    assert yc.train(data, out=out, resume=True, device="cpu").metrics == unbroken.metrics
    assert (out / "last.safetensors").read_bytes() == unbroken.last.read_bytes()
    with pytest.raises(yc.InputError, match="began with epochs 3, so it cannot resume with 5"):
        yc.train(data, out=out, resume=True, epochs=5)

    model, _, metadata = read_checkpoint(unbroken.last)
    for change, cause in [({"step": "1"}, "no sound state"), ({"finished": False}, "optimiser state does not fit")]:
        write_checkpoint(out / "last.safetensors", model, metadata=metadata | change)
        with pytest.raises(yc.InputError, match=cause):
            yc.train(data, out=out, resume=True)
    write(data / "labels/train/0000.txt", "")
    with pytest.raises(yc.InputError, match="photos or labels are not those"):
        yc.train(data, out=out, resume=True)


@pytest.mark.parametrize("epochs", [2, 50])
def test_a_diverging_run_stops_and_leaves_a_sound_checkpoint(epochs, shapes, flags, tmp_path):
    with pytest.raises(yc.InputError, match=r"was not finite for \d+ steps .* a lower lr.*last\.safetensors"):
        yc.train(shapes, out=tmp_path, **flags | {"lr": 1e30, "epochs": epochs})
    assert all(head.isfinite().all() for head in yc.load(tmp_path / "last.safetensors")(torch.rand(1, 3, 64, 64)))


def test_a_resumed_run_may_split_its_batches_further():
    stored = Settings(batch=16, size=(64, 64))
    assert stored.resumed_with({"batch": 8, "accumulate": 2, "size": 64}) == Settings(
        batch=8, accumulate=2, size=(64, 64)
    )
    with pytest.raises(yc.InputError, match="began with batch 16"):
        stored.resumed_with({"batch": 8})


@pytest.fixture
def released_run(tmp_path):
    """Left by version 0.1 on `shapes`, with `--size 64 --epochs 3 --batch 4`, stopped after 8 of its 18 steps."""
    (tmp_path / "run").mkdir()
    shutil.copy(
        Path(__file__).with_name("files") / "format1_interrupted.safetensors", tmp_path / "run/last.safetensors"
    )
    return tmp_path / "run"


@pytest.mark.parametrize("block", [64, 16], ids=["adam", "muon"])
def test_a_format_1_run_resumes_and_finishes(block, released_run, shapes, capsys, monkeypatch):
    monkeypatch.setattr("yolo_cuda.engine.training.muon.BLOCK", block)  # the stored model is narrow
    stored, _, metadata = read_checkpoint(released_run / "last.safetensors")
    first_epoch = metadata["history"]
    result = yc.train(shapes, out=released_run, resume=True, size=64, epochs=3, device="cpu")
    output = capsys.readouterr().err
    assert ("resuming at step 8" in output, "reads differently" in output) == (True, False)
    assert (result.history[:1], len(result.history)) == (first_epoch, 3)
    # The history's losses are of two recipes, so both models are measured with one.
    ((images, targets),) = yc.Dataset(shapes).batches("train", size=64, batch_size=22, augment=False, device="cpu")
    before, after = (yc.YoloLoss(model.spec)(model(images), targets).box for model in (stored, yc.load(result.last)))
    assert after < before
    assert yc.evaluate(result.best, shapes, "train")["trained_on"] == 22


def test_a_format_1_run_resumes_where_its_dataset_now_reads_differently(
    released_run, shapes, tmp_path, capsys, monkeypatch
):
    data = shutil.copytree(shapes.parent, tmp_path / "data")
    shutil.copy(released_run / "last.safetensors", released_run / "best.safetensors")
    for path in data.glob("*/train/001*"):
        path.unlink()
    write(data / "data.yaml", shapes.read_text().replace("circle, square, triangle", "a, b, c"))
    with pytest.raises(yc.InputError, match="photos or labels are not those"):
        yc.train(data, out=released_run, resume=True)

    write(data / "data.yaml", shapes.read_text().replace("circle, square, triangle", "square, Circle, star, triangle"))
    interrupt(monkeypatch, 4, signal.SIGINT, data, out=released_run, resume=True, device="cpu")
    output = capsys.readouterr().err
    assert all(text in output for text in ("now reads differently", "boxes of star", "at step 3", "best so far"))
    result = yc.train(data, out=released_run, resume=True, device="cpu")
    assert [row["epoch"] for row in result.history] == [1, 2, 3]
    assert yc.load(result.best).names == ["circle", "square", "triangle"]
