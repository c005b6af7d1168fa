import json
import shutil

import pytest

import yolo_cuda as yc
from tests.data import samples
from tests.data.samples import write
from tests.models.support import ZOO_WEIGHTS
from yolo_cuda.data.seen import SeenPhotos
from yolo_cuda.engine.evaluation.report import REPORT_FILES


@pytest.fixture
def names(tmp_path):
    return write(tmp_path / "own.names", "\n".join(samples.NAMES))


def test_eval_takes_several_datasets_and_says_what_it_scored(command, names, tmp_path):
    samples.plain(tmp_path / "old")
    samples.photo(tmp_path / "new/val/x.png")
    write(tmp_path / "new/val/x.xml", samples.voc_text([(2, 2, 30, 20, 1)]))
    arguments = ("--weights", ZOO_WEIGHTS, "--names", names, "--device", "cpu")
    command("eval", "old", *arguments, "--json", "old.json")
    output = command("eval", "old", "new", *arguments, "--json", "both.json", "--out", "report")
    old, both = (json.loads((tmp_path / name).read_text()) for name in ("old.json", "both.json"))
    assert (both["images"], both["trained_on"]) == (old["images"] + 1, None)
    assert f"Scored {both['images']} photos: the whole split val; the model is known to have trained on 0" in output
    overall = next(line for line in output.splitlines() if line.startswith("all "))
    assert overall.split()[-3:] == [f"{both[key]:.3f}" for key in ("precision", "recall", "F1")]
    assert f"--conf {both['best_conf']}\n" in output
    assert {path.name for path in (tmp_path / "report").iterdir()} == {*REPORT_FILES}
    assert "not a folder" in command("eval", "old", *arguments, "--out", "old.json", status=1)


def test_eval_counts_the_photos_that_a_checkpoint_trained_on(command, zoo, shapes, tmp_path):
    dataset = yc.Dataset(shapes)
    train, val = dataset.read("train"), dataset.read("val")
    zoo.names, zoo.metadata = dataset.names, SeenPhotos.of_run(train, val, None).to_metadata()
    yc.save(zoo, tmp_path / "best.safetensors")
    assert yc.evaluate(zoo, shapes, quiet=True)["trained_on"] == 0
    assert f"trained on {len(train)} of them" in command(
        "eval", shapes, "--weights", "best.safetensors", "--split", "train"
    )


def test_eval_and_detect_on_a_gpu_find_the_stored_detections(command, darknet, tmp_path, quick_pretend_gpu):
    (tmp_path / "data").mkdir()
    photo = shutil.copy(darknet / "images/dog.jpg", tmp_path / "data")
    weights = ("--weights", darknet / "yolov3-tiny.weights", "--size", "416x416", "--device", "cuda")
    assert "on cuda:0" in command("detect", photo, *weights, "--json", "found.json", "--no-pictures")
    found = json.loads((tmp_path / "found.json").read_text())
    stored = json.loads((darknet / "expected/detections.json").read_text())["yolov3-tiny"]["dog.jpg"]
    assert sorted(row["name"] for row in found) == sorted(row["name"] for row in stored)

    names = sorted({row["name"] for row in stored})
    boxes = [(*row["xyxy"], names.index(row["name"])) for row in stored]
    write(tmp_path / "data/dog.xml", samples.voc_text(boxes, (768, 576), names))
    with quick_pretend_gpu.counting() as counts:
        command("eval", "data", *weights, "--json", "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["AP50"], scores["AP75"], scores["recall"]) == pytest.approx((1, 1, 1))
    assert counts.operations["yolo_cuda postprocess"] == 1
