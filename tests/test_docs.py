"""The manual's Python runs, and its links lead somewhere."""

import re
import runpy

import pytest
import torch

from tests.cases import make_heads, make_targets, pytorchyolo_model, small_spec, yolov5_model
from tests.conftest import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_python_blocks(page, **given):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), given)
    return given


def test_readme():
    names = run_python_blocks("README.md")
    assert names["loss"].total.isfinite()
    assert len(names["detections"]) == 2


def test_api_page():
    names = run_python_blocks("docs/api.md")
    assert names["rows"].shape == (2, 10647, 85)
    names = run_python_blocks("docs/suppression.md", **names)
    assert names["keep"].tolist() == [0, 2]


def test_task_aligned_page():
    assert run_python_blocks("docs/task-aligned.md")["scores"].grad.isfinite().all()


def test_layers_page():
    assert run_python_blocks("docs/layers.md")["y"].shape == (2, 16, 8, 8)


def test_drop_ins_page():
    spec = small_spec()
    given = {
        "p": make_heads(spec, layout="5d", grad=True),
        "targets": make_targets(spec, 5),
        "prediction": torch.rand(2, 9, 8),
    }
    given["model"] = yolov5_model(spec)
    given["model"].yolo_layers = pytorchyolo_model(spec).yolo_layers
    assert run_python_blocks("docs/drop-ins.md", **given)["loss"].requires_grad


def test_drop_in_example():
    found = runpy.run_path(str(ROOT / "examples/drop_in.py"))["found"]
    torch.testing.assert_close(found[:, :4].cpu(), torch.tensor([[12.0, 30, 30, 48]]), rtol=0, atol=1.5)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []
