import json
import shlex
from dataclasses import fields
from inspect import signature

import yolo_cuda as yc
from tests.data import samples
from tests.data.samples import write
from yolo_cuda.cli import evaluate as evaluate_command
from yolo_cuda.cli import train as train_command
from yolo_cuda.engine.evaluation import scoring as evaluate
from yolo_cuda.engine.training.settings import Settings


def test_the_commands_have_the_settings_and_defaults_of_the_functions():
    assert {field.name for field in fields(Settings)} <= signature(train_command.train).parameters.keys()
    options = signature(evaluate_command.evaluate).parameters
    defaults = [options[name].default for name in ("conf", "iou", "max_det")]
    assert defaults == [evaluate.CONF_THRES, evaluate.IOU_THRES, evaluate.MAX_DET]


def test_names_stay_text_from_training_to_evaluation(command, flags, tmp_path):
    names = [r"$\frac{$ [/bold] :smile:", "=1+1\x1b[2J", "../../猫"]
    write(samples.plain(tmp_path / "[red]data") / "classes.txt", "\n".join(names))
    output = command("train", "[red]data", "--model", flags["model"], "--epochs", 1, "--size", "32x64", "--batch", 2)
    suggestion = shlex.split(output.rpartition("try it: ")[2].splitlines()[0])
    output += command(
        "eval", "[red]data", "--weights", "runs/train/best.safetensors", "--split", "train", "--json", "ap"
    )
    output += command("check", "[red]data")
    assert "\x1b" not in output
    assert all(text in output for text in (names[0], r"=1+1\x1b[2J", names[2], "[red]data: YOLO labels"))
    assert [each["name"] for each in json.loads((tmp_path / "ap").read_text())["per_class"]] == names
    assert {path.name for path in tmp_path.iterdir()} == {"[red]data", "runs", "ap"}
    assert float(suggestion[-1]) == yc.load("runs/train/best.safetensors").metadata["best_conf"]
    assert "in 1 image" in command(*suggestion[1:])


def test_mistakes_are_one_line(command, shapes, unbroken):
    assert command("train", "gone", status=1) == "error: gone: no such file or folder\n"
    output = command("eval", shapes, "--weights", unbroken.best, "--split", "test", status=1)
    assert output == f"error: {shapes}: there is no split 'test', only train, val\n"
