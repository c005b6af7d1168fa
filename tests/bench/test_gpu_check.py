"""The script's own logic, with a stand-in for Python whose steps pass, fail or hang."""

import os
import subprocess

import pytest

from tests.conftest import ROOT

STAND_IN = """#!/bin/sh
case "$*" in
  *"$FAILS"*) echo it broke; exit 1 ;;
  *"$HANGS"*) exec sleep 60 ;;
  *) echo 9.0 ;;
esac
"""


@pytest.fixture
def check(tmp_path):
    for name in ("darknet/yolov3-tiny.weights", "bccd/Annotations", "bin"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("python", "compute-sanitizer"):
        (tmp_path / "bin" / name).write_text(STAND_IN)
        (tmp_path / "bin" / name).chmod(0o755)

    def start(**settings):
        env = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "YOLO_CUDA_DATA": tmp_path, "OUT": tmp_path / "out"}
        env |= {"FAILS": "nothing", "HANGS": "nothing"} | settings
        return subprocess.Popen([ROOT / "bench/gpu_check.sh"], env=env, stdout=subprocess.PIPE, text=True)

    return start


def verdicts(process):
    table = process.communicate()[0].partition("| --- | --- | --- | --- |\n")[2]
    return dict(line.split(" | ")[:2] for line in table.replace("\n| ", "\n").removeprefix("| ").splitlines())


def test_a_failed_step_does_not_stop_the_rest(check):
    found = verdicts(process := check(FAILS="-m cuda"))
    assert process.returncode == 1
    assert found.pop("tests") == "FAILED"
    assert set(found.values()) == {"passed"}
    assert {"benchmarks", "initcheck"} <= found.keys()


def test_steps_can_be_chosen(check):
    assert verdicts(process := check(STEPS="train|memcheck")) == dict.fromkeys(("build", "train", "memcheck"), "passed")
    assert process.returncode == 0


def test_the_table_is_printed_when_the_script_is_stopped(check):
    process = check(HANGS="-m cuda")
    assert [process.stdout.readline().split()[1] for _ in range(2)] == ["build", "self-check"]
    process.terminate()
    assert verdicts(process) == {"build": "passed", "self-check": "passed", "stopped": "FAILED"}


def test_no_gpu_test_builds_the_emulator(request):
    marked = [{mark.name for mark in item.iter_markers()} for item in request.session.items]
    assert not [names for names in marked if {"cuda", "emulated"} <= names]
