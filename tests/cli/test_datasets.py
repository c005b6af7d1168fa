import re

from tests.data import samples
from tests.data.samples import write


def test_check_lists_every_problem_and_replaces_no_file(command, tmp_path):
    write(samples.plain(tmp_path / "data") / "labels/train/a.txt", "0 .5 .5 0 .1\n7 .5 .5 .1 .1\nx")
    mine = write(tmp_path / "out/train.jpg", "mine")
    output = command("check", "data", "--out", "out", status=1)
    problems = re.findall(r"(\w+): data/labels/train/a.txt, line (\d)", output)
    assert problems == [("warning", "1"), ("error", "2"), ("error", "3")]
    assert sorted(path.name for path in mine.parent.iterdir()) == ["train-2.jpg", "train.jpg", "val.jpg"]
    assert mine.read_text() == "mine"


def test_anchors(command, shapes):
    output = command("anchors", shapes, "--model", "tiny", "--size", 256)
    assert len(re.findall(r"\d+,\d+", output)) == 6
    (fitted, recall), (own, _) = (map(float, row) for row in re.findall(r"(\d\.\d{3}) +(\d\.\d{3})", output))
    assert (fitted > 0.85 > own, recall) == (True, 1)
