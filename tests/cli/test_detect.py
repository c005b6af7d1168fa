import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest

import yolo_cuda as yc
from tests.conftest import ROOT
from tests.models.support import ZOO_WEIGHTS
from yolo_cuda.media.images import read_photo
from yolo_cuda.media.video import VideoReader

ZOO = ("--weights", ZOO_WEIGHTS, "--device", "cpu")


def files_in(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def test_help_does_not_load_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "yolo_cuda", "detect", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--weights" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "cv2", "numpy", "matplotlib"}


def test_photos_give_pictures_labels_and_json(run, album, detector):
    status, out, _ = run("detect", "album", *ZOO, "--out", "out", "--json", "found.json", "--txt")
    assert status == 0
    assert set(files_in("out")) == {"a.png", "a.txt", "b.PNG", "b.txt", "ç.png", "ç.txt"}
    results = detector("album")
    assert json.loads(Path("found.json").read_text()) == [row for result in results for row in result.to_records()]
    assert set(results[0].to_records()[0]) == {"image", "name", "label", "score", "xyxy"}
    assert f"album/a.png: {len(results[0])} objects" in out
    assert np.array_equal(read_photo("out/a.png"), results[0].plot())
    rows = np.loadtxt("out/b.txt")
    centre, half = rows[:, 1:3] * (96, 40), rows[:, 3:] * (96, 40) / 2
    np.testing.assert_allclose(np.hstack([centre - half, centre + half]), results[1].boxes, atol=1e-3)
    assert rows[:, 0].tolist() == results[1].labels.tolist()


def test_an_unreadable_photo_is_named_and_the_rest_are_done(run, album):
    (album / "b.PNG").write_text("no photo")
    (album / "c.mp4").write_text("no video")
    status, _, err = run("detect", album, *ZOO, "--out", "out", "--json", "found.json")
    assert status == 1
    assert [line.split(": ")[1] for line in err.splitlines()[:2]] == [str(album / "b.PNG"), str(album / "c.mp4")]
    assert "2 of 4 inputs" in err
    assert set(files_in("out")) == {"a.png", "ç.png"}
    assert len({row["image"] for row in json.loads(Path("found.json").read_text())}) == 2


def test_nothing_is_overwritten(run, album):
    (album / "a.txt").write_text("my own labels")
    before = files_in(album)
    status, out, _ = run("detect", album, *ZOO, "--out", album, "--txt")
    assert (status, "name was taken" in out) == (0, True)
    assert run("detect", album, *ZOO, "--json", album / "a.png")[0] == 1
    after = files_in(album)
    assert {name: after[name] for name in before} == before
    assert {"a-2.png", "a-2.txt"} <= after.keys()


def test_photos_of_the_same_name_do_not_collide(run, album):
    shutil.copy(album / "b.PNG", album / "sub" / "a.png")
    shutil.copy(album / "b.PNG", album / "a.jpg")
    assert run("detect", "album/**/a.*", "album/a.png", *ZOO, "--out", "out", "--txt")[0] == 0
    assert set(files_in("out")) == {"a.jpg", "a.txt", "a-2.png", "a-2.txt", "sub/a.png", "sub/a.txt"}


def test_each_run_gets_a_new_folder_and_does_not_read_the_earlier_ones(run, album):
    for _ in range(2):
        assert run("detect", ".", *ZOO)[0] == 0
    assert files_in("runs/detect") == files_in("runs/detect-2") != {}


def test_a_video_gives_a_video(run, clip, detector):
    shutil.copy(clip, "other.avi")
    status, out, _ = run("detect", clip, "other.avi", *ZOO, "--out", "out", "--json", "found.json", "--txt")
    assert (status, out.count(": 20 frames")) == (0, 2)
    for name in ("clip", "other"):
        with VideoReader(Path(f"out/{name}.mp4")) as reader:
            assert (reader.length, reader.fps, reader.read().shape) == (20, 12, (64, 96, 3))
    assert Path("out/clip/000019.txt").read_text() == detector(clip)[19].to_yolo()
    assert {row["frame"] for row in json.loads(Path("found.json").read_text())} == set(range(20))


def test_video_frames_are_rgb_and_in_order(clip, detector):
    capture = cv2.VideoCapture(str(clip))
    for number, result in enumerate(detector(clip)):
        assert result.frame == number
        assert np.array_equal(result.image, capture.read()[1][..., ::-1])
    assert not capture.read()[0]


def test_a_video_that_is_cut_short_says_so(run, clip):
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    status, _, err = run("detect", clip, *ZOO, "--out", "out")
    assert (status, "cut short" in err, list(files_in("out"))) == (1, True, ["clip.mp4"])


def test_ctrl_c_stops_a_camera_and_keeps_what_it_saw(run, clip, monkeypatch):
    opened, open_capture, run_batch = [], cv2.VideoCapture, yc.Detector.run_batch
    batches = iter(range(5))

    def camera(source, *backend):
        opened.append(source)
        return open_capture(str(clip) if source == 2 else source, *backend)

    def interrupted(self, images):
        if next(batches, None) is None:
            raise KeyboardInterrupt
        return run_batch(self, images)

    monkeypatch.setattr(cv2, "VideoCapture", camera)
    monkeypatch.setattr(yc.Detector, "run_batch", interrupted)
    assert run("detect", "2", *ZOO, "--out", "out", "--json", "found.json")[0] == 0
    assert opened == [2]
    assert json.loads(Path("found.json").read_text())[-1]["frame"] == 4
    with VideoReader(Path("out/camera2.mp4")) as reader:
        assert reader.length == 5


def test_names_stay_text(run, album):
    Path("odd.names").write_text("\x1b[2J[bold]\n../../up\n$x$\n")
    (album / "a.png").rename(album / "\x1b[31m[red].png")
    status, out, _ = run("detect", album, *ZOO, "--names", "odd.names", "--out", "out")
    assert (status, "\x1b" in out) == (0, False)
    assert "\\x1b[31m[red].png" in out
    assert "\\x1b[2J[bold]" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.jpg", *ZOO], "missing.jpg: no such file"),
        (["album", "--weights", "missing.weights"], "missing.weights: no such file"),
        (["album", "--weights", "yolov3"], "save it as"),
        (["album", *ZOO, "--size", "big"], "--size must be N or HxW"),
        (["album", *ZOO, "--size", "99999"], "outside 1 to 8192"),
        (["album", *ZOO, "--out", "album/a.png"], "album/a.png"),
        (["album", *ZOO, "--json", "album"], "this is a folder"),
    ],
)
def test_a_fault_is_one_line(run, album, arguments, cause):
    status, _, err = run("detect", *arguments)
    assert (status, len(err.splitlines())) == (1, 1)
    assert cause in err
