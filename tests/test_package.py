"""Importing, building, and the direction of imports."""

import ast
import re
import runpy
import shutil
import subprocess
import sys
import tomllib
from importlib.util import resolve_name

import pytest

import yolo_cuda as yc
from tests.conftest import ROOT
from yolo_cuda.ops import build_info, native

toolkit = runpy.run_path(str(ROOT / "build_support/toolkit.py"))
# A folder may import only from those on earlier lines.
LEVELS = [
    {"utils"},
    {"common"},
    {"ops", "reference"},
    {"models", "media", "compat"},
    {"weights", "data"},
    {"reports"},
    {"engine"},
    {"cli"},
    {"__init__", "__main__"},
]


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


def wrong_imports(source, module):
    """The folders that `module`, a dotted name, imports against the direction."""
    level = {folder: number for number, folders in enumerate(LEVELS) for folder in folders}
    own, imported = module.split(".")[1], []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            imported += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), module.rpartition(".")[0])
            imported += [f"{base}.{alias.name}" for alias in node.names]
    # Any other name of the package itself may come from any folder.
    folders = {f"{name}.__init__".split(".")[1] for name in imported if name.partition(".")[0] == "yolo_cuda"}
    return {each for each in folders - {own, "__version__"} if level.get(each, len(LEVELS)) >= level[own]}


def test_imports_point_one_way():
    found = {}
    for path in (ROOT / "yolo_cuda").rglob("*.py"):
        module = ".".join(path.relative_to(ROOT).with_suffix("").parts)
        found[module] = wrong_imports(path.read_bytes(), module)
    assert {module: folders for module, folders in found.items() if folders} == {}


@pytest.mark.parametrize(
    "line",
    [
        "from yolo_cuda import engine",
        "from yolo_cuda import Detector",
        "import yolo_cuda as yc",
        "import yolo_cuda.engine.export",
        "from ..engine import export",
        "def late():\n    from yolo_cuda.media.photos import read_photo",
    ],
)
def test_a_wrong_import_is_noticed(line):
    assert wrong_imports(line, "yolo_cuda.models.network")


def test_no_loose_modules():
    assert {path.name for path in (ROOT / "yolo_cuda").glob("*.py")} == {"__init__.py", "__main__.py"}


def test_private_torch_calls_are_in_one_module():
    private = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|\btorch\.ops\.mkldnn")
    users = {path.name for path in (ROOT / "yolo_cuda").rglob("*.py") if private.search(path.read_text("utf-8"))}
    assert users == {"torch_internals.py"}


def test_opencv_is_neither_imported_nor_required():
    """Its packages overwrite each other, so installing us would break a user's own."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert "opencv" not in str([project["dependencies"], project["optional-dependencies"]])
    assert not [
        path for path in (ROOT / "yolo_cuda").rglob("*.py") if re.search(r"(import|from) cv2", path.read_text("utf-8"))
    ]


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
