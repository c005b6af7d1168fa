"""The manual's lines for tracking and tiling."""

import numpy as np
import pytest

import yolo_cuda as yc
from tests.media.support import write_clip
from tests.test_docs import run_python_blocks
from yolo_cuda.media.photos import write_photo


def test_results_can_be_tracked_and_tiled(detector, photo, tmp_path, monkeypatch):
    pytest.importorskip("supervision")
    pytest.importorskip("trackers")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(yc, "Detector", lambda name: detector)
    write_clip(tmp_path / "clip.mp4", [photo] * 4)
    write_photo("large.jpg", np.tile(photo, (6, 8, 1)))
    names = run_python_blocks("docs/detection.md")
    tracked, tiled = names["tracked"], names["tiled"]
    assert len(tracked) == len(names["result"])
    assert (tracked.tracker_id[tracked.confidence > 0.5] >= 0).all()
    assert tracked.confidence.max() > 0.5
    assert len(tiled) > len(names["whole"])
    assert 416 < tiled.xyxy[:, 2].max() <= 768
