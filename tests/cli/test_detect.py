import json
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import yolo_cuda as yc
from tests.conftest import ROOT
from tests.media.support import HEIC, files_limited_to, write_clip
from tests.models.support import ZOO_WEIGHTS
from yolo_cuda.engine.detection.outputs import OutputFolder
from yolo_cuda.media.frames import VideoFrame, read_frames
from yolo_cuda.media.photos import is_drawing, opens_everywhere, read_photo, write_photo

ZOO = ("--weights", ZOO_WEIGHTS, "--device", "cpu")


def files_in(folder):
    """The files below a folder, apart from the dataset that `--txt` writes."""
    files = {path.relative_to(folder).as_posix(): path for path in Path(folder).rglob("*") if path.is_file()}
    return {name: path.read_bytes() for name, path in files.items() if not name.startswith("dataset/")}


def records():
    return json.loads(Path("found.json").read_text())


def after_results(monkeypatch, number, action):
    """Calls `action` once the detector has given this many results."""
    stream = yc.Detector.stream

    def watched(*arguments):
        for given, result in enumerate(stream(*arguments)):
            if given == number:
                action()
            yield result

    monkeypatch.setattr(yc.Detector, "stream", watched)


def test_help_does_not_load_the_heavy_libraries():
    command = [sys.executable, "-X", "importtime", "-m", "yolo_cuda", "detect", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--weights" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "av", "numpy", "matplotlib"}


def test_photos_give_pictures_labels_and_json(run, album, detector):
    status, out, _ = run("detect", "album", *ZOO, "--out", "out", "--json", "found.json", "--txt")
    assert status == 0
    assert set(files_in("out")) == {"a.png", "a.txt", "b.PNG", "b.txt", "ç.png", "ç.txt"}
    results = detector("album")
    assert records() == [row for result in results for row in result.to_records()]
    assert set(results[0].to_records()[0]) == {"image", "name", "label", "score", "xyxy"}
    assert f"album/a.png: {len(results[0])} objects" in out
    assert np.array_equal(read_photo("out/a.png"), results[0].plot())
    rows = np.loadtxt("out/b.txt")
    centre, half = rows[:, 1:3] * (96, 40), rows[:, 3:] * (96, 40) / 2
    np.testing.assert_allclose(np.hstack([centre - half, centre + half]), results[1].boxes, atol=1e-3)
    assert rows[:, 0].tolist() == results[1].labels.tolist()


def test_txt_writes_a_dataset_that_reads_back_without_the_drawings(run, album, photo, detector):
    Image.fromarray(photo[..., 1].astype(np.uint16) << 4).save(album / "deep.png")
    Image.fromarray(photo[::-1]).save(album / "pages.tif", save_all=True, append_images=[Image.fromarray(photo[9:])])
    assert run("detect", "album", *ZOO, "--out", "out", "--txt")[0] == 0
    dataset = yc.Dataset("out/dataset")
    split = dataset.read("train")
    assert dataset.names == detector.names
    assert Path("out/dataset/images/train/a.png").read_bytes() == (album / "a.png").read_bytes()
    assert opens_everywhere(Path("out/dataset/images/train/deep.png"))
    assert [path.stem for path in split.photos] == ["a", "b", "deep", "pages_000000", "pages_000001", "ç"]
    for index, result in enumerate(detector("album")):
        assert np.array_equal(read_photo(split.photos[index]), result.image)
        np.testing.assert_allclose(split.boxes_of(index)["xyxy"], result.boxes, atol=1e-3)


def test_a_dataset_is_never_added_to_or_mixed_with_pictures(run, album):
    shutil.copytree("album", "dataset")
    for _ in range(2):
        assert run("detect", "album", "dataset", *ZOO, "--out", "out", "--txt")[0] == 0
    assert [len(list(Path("out", name).glob("images/*/*"))) for name in ("dataset", "dataset-2", "dataset-3")] == [
        0,
        6,
        6,
    ]


def test_an_unreadable_photo_is_named_and_the_rest_are_done(run, album):
    (album / "b.PNG").write_text("no photo")
    (album / "c.mp4").write_text("no video")
    status, _, err = run("detect", album, *ZOO, "--out", "out", "--json", "found.json")
    assert status == 1
    assert [line.split(": ")[1] for line in err.splitlines()[:2]] == [str(album / "b.PNG"), str(album / "c.mp4")]
    assert "2 of 4 inputs" in err
    assert set(files_in("out")) == {"a.png", "ç.png"}
    assert len({row["image"] for row in records()}) == 2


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


def test_two_runs_into_one_folder_keep_both_pictures(detector, album, tmp_path):
    (result,) = detector(album / "a.png")
    first, second = (OutputFolder(tmp_path / "out", [result.source], True, False) for _ in range(2))
    with first, second:
        first.add(result)
        second.add(result)
    assert set(files_in(tmp_path / "out")) == {"a.png", "a-2.png"}


def test_every_picture_in_a_phones_folder_is_read_or_named(run, album, photo):
    pytest.importorskip("pi_heif")
    shutil.copy(HEIC, album / "c.HEIC")
    write_photo(album / "d.bmp", photo)
    Image.fromarray(photo).save(album / "e.tif", save_all=True, append_images=[Image.fromarray(photo[:40])])
    (album / "f.dng").touch()
    status, out, err = run("detect", "album", *ZOO, "--out", "out")
    assert (status, "e.tif: 2 pages" in out, err.startswith("warning: album: skipped"), "f.dng" in err) == (
        0,
        *[True] * 3,
    )
    assert set(files_in("out")) == {"a.png", "b.PNG", "c.jpg", "d.png", "e/000000.tif", "e/000001.tif", "ç.png"}
    assert all(is_drawing(Path("out", name)) for name in files_in("out"))


def test_a_video_gives_a_video(run, clip, detector):
    shutil.copy(clip, "other.avi")
    status, out, _ = run("detect", clip, "other.avi", *ZOO, "--out", "out", "--json", "found.json", "--txt")
    assert (status, out.count(": 20 frames")) == (0, 2)
    for name in ("clip", "other"):
        frames = list(read_frames(Path(f"out/{name}.mp4")))
        assert (len(frames), frames[12].time, frames[0].image.shape) == (20, 1, (64, 96, 3))
    assert Path("out/clip/000019.txt").read_text() == detector(clip)[19].to_yolo()
    assert {(row["frame"], row["time"]) for row in records()} == {
        (number, round(number / 12, 6)) for number in range(20)
    }


def test_a_video_keeps_its_timing_and_sound_and_its_objects_are_not_added_up(run, photo, detector):
    av, times = pytest.importorskip("av"), [0, 0.033, 0.067, 0.5, 2]
    write_clip(Path("a.mkv"), [photo] * 5, "ffv1", times=times, sound=3, pix_fmt="bgr0")
    status, out, _ = run("detect", "a.mkv", *ZOO, "--out", "out")
    written = [frame.time for frame in read_frames(Path("out/a.mp4"))]
    assert (status, np.diff(written)) == (0, pytest.approx(np.diff(times)))
    with av.open("out/a.mp4") as file:
        assert float(file.streams.audio[0].duration * file.streams.audio[0].time_base) == pytest.approx(3, abs=0.1)
    name, most = Counter(row["name"] for row in detector(photo)[0].to_records()).most_common()[0]
    assert f"with at most {most} {name}" in out
    assert out.splitlines()[1].startswith("5 frames, ")


def test_video_frames_are_rgb_and_in_order(clip, detector):
    capture = pytest.importorskip("cv2").VideoCapture(str(clip))
    for number, result in enumerate(detector(clip)):
        assert result.frame == number
        assert np.array_equal(result.image, capture.read()[1][..., ::-1])
    assert not capture.read()[0]


def test_a_video_that_is_cut_short_says_so(run, clip):
    clip.write_bytes(clip.read_bytes()[: clip.stat().st_size // 2])
    status, _, err = run("detect", clip, *ZOO, "--out", "out")
    assert (status, "cut short" in err, list(files_in("out"))) == (1, True, ["clip.mp4"])


def test_ctrl_c_stops_a_camera_and_keeps_what_it_saw(run, photo, monkeypatch):
    def camera(number):
        assert number == 2
        return (VideoFrame(photo, frame, frame / 10, 0.1) for frame in count())

    pytest.importorskip("av")
    monkeypatch.setattr("yolo_cuda.media.ffmpeg.camera.read_camera", camera)
    after_results(monkeypatch, 4, lambda: signal.raise_signal(signal.SIGINT))
    assert run("detect", "2", *ZOO, "--out", "out", "--json", "found.json")[0] == 0
    assert (records()[-1]["frame"], len(list(read_frames(Path("out/camera2.mp4"))))) == (4, 5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_all_that_was_found(run, clip, monkeypatch, number):
    handler = signal.getsignal(number)
    after_results(monkeypatch, 6, lambda: signal.raise_signal(number))
    assert run("detect", clip, *ZOO, "--out", "out", "--json", "found.json", "--txt")[0] == 128 + number
    assert records()[-1]["frame"] + 1 == len(list(read_frames(Path("out/clip.mp4")))) == len(files_in("out/clip")) == 7
    assert (signal.getsignal(number), list(Path().rglob(".partial*"))) == (handler, [])


@pytest.mark.parametrize("results", [0, 2])
def test_a_crash_keeps_all_that_was_found_or_else_the_earlier_json(run, album, monkeypatch, results):
    Path("found.json").write_text('[{"image": "earlier"}]')
    after_results(monkeypatch, results, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run("detect", "album", *ZOO, "--json", "found.json")
    assert {row["image"] for row in records()} == ({"album/a.png", "album/b.PNG"} if results else {"earlier"})
    assert len(files_in("runs")) == results


def test_a_missing_source_costs_only_itself(run, album, monkeypatch, detector):
    assert [len(list(detector.stream([album / "gone.jpg", album], (errors := []).append))), len(errors)] == [3, 1]
    stream = yc.Detector.stream
    monkeypatch.setattr(yc.Detector, "stream", lambda *arguments: (album / "b.PNG").unlink() or stream(*arguments))
    status, _, err = run("detect", "gone.jpg", "album", *ZOO, "--json", "found.json")
    assert (status, err.count("no such file"), "2 of 4 inputs" in err) == (1, 2, True)
    assert {row["image"] for row in records()} == {"album/a.png", "album/sub/ç.png"}


def test_a_full_disk_costs_only_the_files_that_do_not_fit(run, album, photo):
    write_clip(Path("a clip.avi"), [np.roll(photo, 7 * shift, axis=0) // 2 + shift for shift in range(60)], "mjpeg")
    write_photo(album / "b.PNG", np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8))
    with files_limited_to(30_000):
        status, out, err = run(
            "detect", "a clip.avi", "album", *ZOO, "--out", "out", "--max-det", 1, "--json", "found.json"
        )
    assert (status, "2 outputs could not be written" in err, "the rest is saved" in out) == (1, True, True)
    assert "out/a clip.mp4: cannot be written (File too large)" in err
    assert set(files_in("out")) == {"a clip.mp4", "a.png", "ç.png"}
    assert next(read_frames(Path("out/a clip.mp4"))).image.shape == photo.shape
    assert len(records()) == 63


def test_json_that_cannot_be_written_does_not_cost_the_pictures(run, album):
    if not Path("/dev/full").exists():
        pytest.skip("the system has no device that is always full")
    status, _, err = run("detect", "album", *ZOO, "--out", "out", "--json", "/dev/full")
    assert (status, err.count("/dev/full: cannot be written"), len(files_in("out"))) == (1, 1, 3)


def test_json_goes_through_a_link_into_a_pipe_or_to_stdout(run, album):
    detect = ("detect", "album/a.png", *ZOO, "--no-pictures", "--json")
    Path("link").symlink_to("found.json")
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        assert run(*detect, "link")[0] == run(*detect, "pipe")[0] == 0
        status, out, err = run(*detect, "-")
        assert json.loads(out) == json.load(pipe) == records() != []
    assert (status, "a.png" in err, Path("link").is_symlink(), Path("pipe").is_fifo()) == (0, True, True, True)
    assert sorted(path.name for path in Path().iterdir()) == ["album", "found.json", "link", "pipe"]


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


def test_a_full_disk_keeps_the_records_that_fitted_and_the_earlier_json(run, album, detector):
    found = [row for result in detector("album") for row in result.to_records()]
    for name in ("found.json", "found-2.json"):
        with files_limited_to(len(json.dumps(found)) * 3 // 4):
            status, _, err = run("detect", "album", *ZOO, "--no-pictures", "--json", "found.json")
        kept = json.loads(Path(name).read_text())
        assert (status, f"the records until then are in {name}" in err) == (1, True)
        assert kept == found[: len(kept)]
        assert len(kept) > len(found) * 2 // 3
    assert sorted(path.name for path in Path().iterdir()) == ["album", "found-2.json", "found.json"]
