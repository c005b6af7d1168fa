"""The benchmarks' GPU path, shrunk to run on the pretend GPU: one small case of each operation, timed once."""

import json
import subprocess
import sys

from tests.conftest import ROOT


def test_the_benchmarks_run_on_a_gpu(real_data, tmp_path):
    results = tmp_path / "results.json"
    command = [sys.executable, "-m", "tests.pretend_gpu", "pytest", "bench", "--smoke", "--benchmark-json", results]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout[-4000:] + run.stderr[-2000:]
    timed = [each["extra_info"] for each in json.loads(results.read_text())["benchmarks"]]
    assert {each["gpu"] for each in timed} == {"Pretend GPU"}
    operations = {each["operation"] for each in timed if each["contender"] == "ours"}
    assert {"loss", "decode", "nms", "postprocess", "training step", "detection"} <= operations
    assert "| nms |" in run.stdout
