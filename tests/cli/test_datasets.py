import re

from tests.data import samples, trees
from tests.data.samples import write
from tests.data.trees import cats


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


def test_check_shows_what_came_from_where_and_what_lists_leave_out(command, tmp_path):
    trees.image_sets(tmp_path / "old", cats(5))
    write(tmp_path / "old/ImageSets/Main/default.txt", "p0\np1\np2")
    trees.yaml(tmp_path / "new", cats(7))
    write(tmp_path / "new/train.txt", "".join(f"images/p{index}.jpg\n" for index in range(6)))
    output = command("check", "old", "new/data.yaml")
    assert re.search(r"old \(Pascal VOC\) +0 +3 +2\nnew/data.yaml \(YOLO\) +6 +0 +1\n", output)
    assert "train uses 7 photos for training and 2 for validation (held-out)" in output


def test_what_cannot_train_does_not_pass_check(command, tmp_path):
    trees.yolo(tmp_path / "data", cats(1))
    assert "at least two photos need boxes" in command("check", "data", status=1)


def test_convert(command, tmp_path):
    trees.voc(tmp_path / "old", cats(2))
    trees.cvat(tmp_path / "new", cats(3))
    assert re.search(r"sound photos +5\n", command("convert", "old", "new", "--to", "coco", "--out", "both"))
    assert "must be one of yolo, voc, coco" in command("convert", "old", "--to", "csv", "--out", "x", status=1)
