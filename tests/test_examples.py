import re
import runpy
import sys

from tests.conftest import ROOT


def test_the_example_overfits_bccd_and_follows_the_reference(real_data, tmp_path, monkeypatch, capsys):
    options = ["--photos", "1", "--steps", "100", "--size", "224", "288", "--out", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["overfit_bccd.py", str(real_data / "bccd"), *options])
    runpy.run_path(str(ROOT / "examples/overfit_bccd.py"), run_name="__main__")
    found, cells, detections = map(
        int, re.search(r"found (\d+) of (\d+) .* (\d+) det", capsys.readouterr().out).groups()
    )
    assert found >= 0.8 * max(cells, detections)
