"""The emulator notices broken kernels, and the runtime's errors say what to do."""

import os
import shutil
import subprocess
import sys

import pytest

import yolo_cuda as yc
from tests import emulator
from tests.cases import make_heads, small_spec
from yolo_cuda.ops import native

MUTATIONS = {
    "decode without its barrier": (
        "decode.cu",
        "    __syncthreads();  // or rows would leave before other threads have filled them\n",
        "",
        "test_decode.py::test_variants",
    ),
    "gradient without its barrier": (
        "loss_backward.cu",
        "  __syncthreads();  // or another thread's zero could land on a slope\n",
        "",
        "test_loss.py::test_box_counts",
    ),
    "gradient without its bounds check": (
        "loss_backward.cu",
        "if (tail + thread_index() < count) data",
        "data",
        "test_loss.py::test_box_counts",
    ),
    "sort without its second barrier": (
        "sort.cuh",
        "staging[own ^ distance];\n        __syncthreads();",
        "staging[own ^ distance];",
        "test_nms.py::test_ties_and_odd_scores",
    ),
    "sums without a last block": (
        "device.cuh",
        "return __syncthreads_or(last);",
        "return blockIdx.y == 0;",
        "test_norm_act.py::test_shapes",
    ),
    "padding without its bounds check": (
        "postprocess.cu",
        "position < output.max_detections; position +=",
        "position <= output.max_detections; position +=",
        "test_postprocess.py::test_options",
    ),
}


@pytest.fixture(scope="module")
def project_copy(tmp_path_factory):
    root = tmp_path_factory.mktemp("mutant")
    for folder in ("csrc", "tests"):
        shutil.copytree(emulator.ROOT / folder, root / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("CMakeLists.txt", "pyproject.toml"):
        shutil.copy(emulator.ROOT / file, root)
    return root


@pytest.mark.parametrize("name", MUTATIONS)
def test_each_mutation_still_finds_its_line(name):
    file, sound, _, _ = MUTATIONS[name]
    assert (emulator.ROOT / "csrc/cuda" / file).read_text().count(sound) == 1


@pytest.mark.skipif(not os.environ.get("YOLO_CUDA_MUTATE"), reason="rebuilds the kernels: set YOLO_CUDA_MUTATE=1")
@pytest.mark.parametrize("name", MUTATIONS)
def test_a_broken_kernel_fails(project_copy, name):
    file, sound, broken, test = MUTATIONS[name]
    source = project_copy / "csrc/cuda" / file
    original = source.read_text()
    source.write_text(original.replace(sound, broken))
    command = [sys.executable, "-m", "pytest", "-x", "-m", "emulated", f"tests/ops/{test}"]
    env = {**os.environ, "PYTHONPATH": str(emulator.ROOT)}
    run = subprocess.run(command, cwd=project_copy, env=env, capture_output=True, text=True, check=False)
    source.write_text(original)
    assert "AssertionError" in run.stdout or "Segmentation fault" in run.stderr


@pytest.mark.parametrize(("status", "advice"), [(1, "Update the driver"), (2, "TORCH_CUDA_ARCH_LIST=9.9 pip install")])
def test_errors_say_how_to_rebuild(emulated_module, status, advice):
    with emulator.running_on(emulated_module, emulated=True), pytest.MonkeyPatch.context() as patch:
        patch.setattr(native, "where", lambda tensor: (status, 0, None))
        with pytest.raises(RuntimeError, match=advice):
            yc.decode(make_heads(small_spec()), small_spec())
