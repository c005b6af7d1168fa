"""The Python of the manual's pages on export runs."""

import shutil

import numpy as np
import pytest

import yolo_cuda as yc
from tests.test_docs import run_python_blocks
from yolo_cuda.media.photos import write_photo


def test_export_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_python_blocks("docs/export.md")["detector"].names == ["cat"]


def test_deploy_page(zoo_onnx, tmp_path, monkeypatch):
    pytest.importorskip("cv2", reason="OpenCV is not installed")
    monkeypatch.chdir(tmp_path)
    shutil.copy(zoo_onnx, "model.onnx")
    write_photo(tmp_path / "photo.jpg", np.random.default_rng(0).integers(256, size=(32, 44, 3), dtype=np.uint8))
    boxes = run_python_blocks("docs/deploy.md")["boxes"]
    (expected,) = yc.Detector("model.onnx", conf_thres=0.3, iou_thres=0.2, max_det=3, device="cpu")("photo.jpg")
    assert len(expected) > 0
    boxes = boxes.clip(0, [44, 32, 44, 32])
    np.testing.assert_allclose(boxes[(boxes[:, 2:] > boxes[:, :2]).all(1)], expected.boxes, atol=0.01)
