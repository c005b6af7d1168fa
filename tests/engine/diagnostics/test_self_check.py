import os
import re
import subprocess
import sys

import pytest
import torch

from tests.conftest import ROOT
from yolo_cuda.cli.diagnostics import _DEMO_BATCH, _DEMO_SIDE
from yolo_cuda.engine.diagnostics.self_check import check_kernels

DIGESTS = """
import hashlib, torch
from yolo_cuda.engine.diagnostics import self_check
print(torch.backends.cpu.get_cpu_capability())
for name, operation in self_check._operations(torch.device("cpu"), 2, 160):
    if name != "non_max_suppression":  # its input comes from torch's sigmoid, whose bits do vary
        data = b"".join(each.flatten().view(torch.uint8).numpy().tobytes() for each in operation(self_check._kernels()))
        print(name, hashlib.sha256(data).hexdigest())
"""


def test_every_gpu_entry_point_is_checked(pretend_gpu):
    bindings = "".join(path.read_text() for path in (ROOT / "csrc/bindings").glob("*.h"))
    bound = set(re.findall(r'module\.def\(\s*"(\w+)",\s*\[\]\(py::handle where', bindings))
    with pretend_gpu.counting() as counts:
        assert [check for check in check_kernels(pretend_gpu.device) if check.fault] == []
    assert {name.split()[1] for name in counts.operations if name.startswith("yolo_cuda ")} == bound


def test_the_kernels_pass_at_the_demos_size(hardware):
    assert [check for check in check_kernels(hardware, _DEMO_BATCH, _DEMO_SIDE) if check.fault] == []


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs AVX2")
def test_every_instruction_set_gives_the_same_bits():
    names = ["default", "avx2", "avx512"][: 3 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2]
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", DIGESTS],
            cwd=ROOT,
            env=os.environ | {"ATEN_CPU_CAPABILITY": name},
            stdout=subprocess.PIPE,
            text=True,
        )
        for name in names
    ]
    outputs = [run.communicate()[0].splitlines() for run in runs]
    assert [lines[0] for lines in outputs] == ["DEFAULT", "AVX2", "AVX512"][: len(names)]
    assert len(outputs[0]) == 15
    assert all(lines[1:] == outputs[0][1:] for lines in outputs)
