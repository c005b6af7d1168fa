"""Importing, building, and the direction of imports."""

import ast
import re
import runpy
import shutil
import subprocess
import sys

import pytest

import yolo_cuda as yc
from tests.conftest import ROOT
from yolo_cuda.ops import build_info, native

toolkit = runpy.run_path(str(ROOT / "build_support/toolkit.py"))
LEVELS = {
    "ops": 1,
    "reference": 1,
    "compat": 2,
    "targets": 2,
    "models": 3,
    "data": 3,
    "engine": 4,
    "cli": 5,
    "__main__": 6,
}


def test_every_public_name_resolves():
    assert all(getattr(yc, name) is not None for name in yc.__all__)
    with pytest.raises(AttributeError, match="no_such_name"):
        yc.no_such_name  # noqa: B018


def test_the_kernels_need_only_torch_and_numpy():
    program = """
import sys, yolo_cuda as yc
assert "torch" not in sys.modules
yc.reference.YoloLoss
assert "_yolo_cuda" not in sys.modules
yc.YoloLoss, yc.non_max_suppression, yc.targets_from_boxes
import torch
yc.nms(torch.zeros(1, 4), torch.zeros(1), 0.5)
assert not torch.cuda.is_initialized()
heavy = {"cv2", "PIL", "matplotlib", "typer", "rich", "yaml", "onnx", "safetensors", "torchvision", "torch._dynamo"}
print(*heavy & set(sys.modules))
"""
    assert (
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True).stdout.strip() == b""
    )


def test_imports_point_one_way():
    for path in (ROOT / "yolo_cuda").rglob("*.py"):
        own = path.relative_to(ROOT).with_suffix("").parts[1]
        imports = [
            node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.Import | ast.ImportFrom)
        ]
        for other in re.findall(r"yolo_cuda\.(\w+)", " ".join(map(ast.unparse, imports))):
            assert own in ("__init__", other) or LEVELS.get(other, 0) < max(LEVELS.get(own, 0), 1), (
                f"{path} imports {other}"
            )


def test_a_stale_binary_is_refused(tmp_path):
    for folder in ("csrc", "build_support"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    assert native._load_extension(tmp_path) is native.lib
    with (tmp_path / "csrc/calls/backend.h").open("a") as header:
        header.write("\n")
    with pytest.raises(ImportError, match=r"other sources.*pip install \."):
        native._load_extension(tmp_path)


def test_build_info():
    info = build_info()
    assert bool(info.architectures) == (info.cuda_version is not None)
    assert all(re.fullmatch(r"(sm|compute)_\d+[af]?", name) for name in info.architectures)


@pytest.fixture
def cuda_12_nvcc(tmp_path):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho release 12.4, sm_61 sm_70 sm_75 sm_80 sm_86 sm_89 sm_90\n")
    nvcc.chmod(0o755)
    return nvcc


@pytest.mark.parametrize(
    ("requested", "chosen"),
    [
        ("", ["75-real", "80-real", "86-real", "90"]),
        ("9.0", ["90-real"]),
        ("7.5 8.6+PTX;9.0a", ["75-real", "86", "90a-real"]),
        ("Ampere", ["80-real", "86"]),
        ("5.2 6.1 7.0", ["70-real"]),
    ],
)
def test_architectures(monkeypatch, cuda_12_nvcc, requested, chosen):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    assert toolkit["architectures"](cuda_12_nvcc) == chosen


@pytest.mark.parametrize("requested", ["12.0", "6.1", "sm_90"])
def test_unusable_architectures_are_refused(monkeypatch, cuda_12_nvcc, requested):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", requested)
    with pytest.raises(SystemExit, match=r"the choices are: 7\.0 7\.5"):
        toolkit["architectures"](cuda_12_nvcc)
