import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
from PIL import Image

import yolo_cuda as yc
from tests.media.support import read_until_error, write_clip
from tests.models.support import ZOO_WEIGHTS, as_batch, refusal
from tests.test_docs import run_python_blocks
from yolo_cuda.engine.detection import detector as detect
from yolo_cuda.engine.detection import torch_heads
from yolo_cuda.media import resizing
from yolo_cuda.media.photos import read_photo
from yolo_cuda.media.resizing import letterbox
from yolo_cuda.models import Network
from yolo_cuda.utils.device import choose_device, choose_precision


def assert_same_results(actual, expected):
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert len(theirs) > 0
        assert ours.labels.equal(theirs.labels)
        torch.testing.assert_close((ours.boxes, ours.scores), (theirs.boxes, theirs.scores), rtol=0, atol=1e-2)


@pytest.mark.parametrize("own_resizing", [False, True])
@pytest.mark.parametrize(("name", "side"), [("yolov3-tiny", 416), ("yolo-fastest-1.1", 320)])
def test_real_photos_give_what_opencv_found(darknet, name, side, own_resizing, real_device, monkeypatch):
    score_error, pixel_error = (0.01, 2) if real_device.type == "cpu" else (0.03, 3)  # a GPU runs in float16
    if own_resizing:  # pixels within one level of OpenCV's move the scores this far
        score_error, pixel_error = 0.04, 3
    else:
        cv2 = pytest.importorskip("cv2")
        monkeypatch.setattr(resizing, "resize", lambda photo, size: cv2.resize(photo, size[::-1]))
    expected = json.loads((darknet / "expected/detections.json").read_text())[name]
    model = yc.load(darknet / f"{name}.weights")
    model.architecture = replace(model.architecture, nms_kind="default")  # OpenCV knows only plain IoU
    results = yc.Detector(model, (side, side), device=real_device, resize="letterbox")(darknet / "images")
    assert [result.source.name for result in results] == list(expected)
    for result, wanted in zip(results, expected.values(), strict=True):
        found = result.to_records()
        assert len(found) == len(wanted)
        for row in wanted:
            box = np.clip(row["xyxy"], 0, result.size[::-1] * 2)
            match = min((r for r in found if r["name"] == row["name"]), key=lambda r: abs(box - r["xyxy"]).max())
            assert match["score"] == pytest.approx(row["score"], abs=score_error)
            assert match["xyxy"] == pytest.approx(box, abs=pixel_error)


def test_results_are_the_plain_model_and_reference_in_the_photos_pixels(detector, zoo, photo):
    image, place = letterbox(photo, (32, 48))
    with torch.no_grad():
        (rows,) = yc.reference.postprocess(zoo(as_batch(image)), zoo.spec).to_list()
    (result,) = detector(photo)
    expected = (rows[:, :4] * 2).clamp(torch.zeros(4), torch.tensor([96.0, 64, 96, 64]))
    visible = (expected[:, 2:] > expected[:, :2]).all(1)
    assert (place.top, place.left, len(result) > 10) == (0, 0, True)
    torch.testing.assert_close(result.boxes, expected[visible], rtol=0, atol=1e-2)
    torch.testing.assert_close(result.scores, rows[visible, 4], rtol=0, atol=1e-4)
    assert result.labels.equal(rows[visible, 5].long())


def test_every_kind_of_image_gives_the_same_result(detector, album, photo):
    chw = torch.from_numpy(photo).permute(2, 0, 1)
    forms = [album / "a.png", str(album / "a.png"), str(album / "a.*"), Image.fromarray(photo).convert("RGBA")]
    forms += [np.dstack([photo, photo[..., 0]]), photo[..., ::-1].copy()[..., ::-1], np.asfortranarray(photo)]
    forms += [photo[None], chw, chw / 255, (chw / 255).half()[None], torch.from_numpy(photo)]
    assert_same_results(detector(forms), detector(photo) * len(forms))
    assert_same_results(detector(photo[..., 0]), detector(np.dstack([photo[..., 0]] * 3)))
    assert detector([]) == []


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_mixed_sizes_do_not_depend_on_the_batch(detector, album, batch_size):
    (album / "._a.png").write_text("macOS metadata")
    (album / "notes.txt").touch()
    (album / "sub" / "loop").symlink_to(album)
    results = yc.Detector(ZOO_WEIGHTS, device="cpu", batch_size=batch_size)(album)
    assert [result.size for result in results] == [(64, 96), (40, 96), (64, 50)]
    assert_same_results(results, [detector(result.source)[0] for result in results])
    assert all((result.boxes[:, 2:] > result.boxes[:, :2]).all() for result in results)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.zeros((8, 8, 3), np.float32), "must be RGB uint8"),
        (np.zeros((3, 8, 8), np.uint8), "must be RGB uint8"),
        (np.zeros((0, 8, 3), np.uint8), "must be RGB uint8"),
        (torch.full((3, 8, 8), 200.0), "must hold RGB in [0, 1]"),
        (torch.full((3, 8, 8), torch.nan), "must hold RGB in [0, 1]"),
        (torch.zeros(3, 8, 8).long(), "uint8 or floating point"),
        (torch.zeros(8, 8), "[3, H, W]"),
        ("missing.jpg", "no such file"),
        ("missing/*.jpg", "no photos or videos"),
        (0, "detector.stream(0)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_images_are_refused(detector, image, cause):
    assert cause in refusal(detector, image)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"conf_thres": 25}, "conf_thres"),
        ({"iou_thres": float("nan")}, "iou_thres"),
        ({"size": 100}, "not a multiple of 8"),
        ({"classes": ["unicorn"]}, "no class 'unicorn'"),
        ({"classes": [3]}, "no class 3"),
        ({"max_det": 0}, "max_det must be from 1"),
        ({"resize": "crop"}, "resize must be"),
        ({"names": ["a", "b", "c"]}, "has its own spec and names"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "not available"),
        ({"precision": "int8"}, "precision must be"),
    ],
)
def test_bad_options_are_refused(zoo, options, cause):
    assert cause in refusal(yc.Detector, zoo, **options)


def test_options_reach_the_result(detector, zoo, photo):
    (everything,) = detector(photo)
    (cats,) = yc.Detector(zoo, device="cpu", classes=["cat"])(photo)
    assert 0 < len(cats) == (everything.labels == 0).sum() < len(everything)
    assert len(yc.Detector(zoo, device="cpu", max_det=3)(photo)[0]) == 3
    assert len(yc.Detector(zoo, size=(64, 96), device="cpu")(photo)[0]) > len(everything)
    (nothing,) = yc.Detector(zoo, conf_thres=1)(photo)
    assert (nothing.boxes.shape, nothing.to_yolo()) == ((0, 4), "")
    assert np.array_equal(nothing.plot(), photo)


def test_the_path_of_a_gpu_gives_the_same_on_the_cpu(detector, zoo, photo, monkeypatch):
    monkeypatch.setattr(torch_heads, "can_chain", lambda *_: False)
    monkeypatch.setattr(torch_heads, "can_pack", lambda *_: False)
    assert_same_results(yc.Detector(zoo, device="cpu")([photo, photo[:40]]), detector([photo, photo[:40]]))


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_lower_precision_stays_close(detector, zoo, photo, precision):
    (result,) = yc.Detector(zoo, precision=precision)(photo)
    assert result.scores[0].item() == pytest.approx(detector(photo)[0].scores[0].item(), abs=0.05)


def test_the_cpu_keeps_float32_for_inference():
    assert choose_precision(choose_device("cpu")) == torch.float32


def test_a_model_in_training_is_not_touched(zoo, photo):
    zoo.train()
    yc.Detector(zoo, size=64)(photo)
    assert (zoo.training, zoo.input_size, zoo.blocks[0].norm.num_batches_tracked) == (True, (32, 48), 0)
    assert all(parameter.requires_grad and parameter.is_contiguous() for parameter in zoo.parameters())


def test_a_stream_reads_only_a_little_ahead_and_stops_its_threads(zoo, photo):
    numbers, threads = count(), threading.active_count()
    stream = yc.Detector(zoo, batch_size=2).stream(photo for _ in numbers)
    next(stream)
    stream.close()
    assert next(numbers) <= 12
    assert threading.active_count() == threads


def test_a_small_input_size_does_not_pile_up_full_size_images(detector):
    assert detector.batch_size == 32


def test_a_generator_may_reuse_its_buffer(detector, photo):
    def refilled(buffer):
        for frame in frames:
            buffer[:] = frame
            yield buffer

    frames = [np.roll(photo, shift, axis=0) for shift in range(6)]
    assert_same_results(detector(refilled(photo.copy())), detector(frames))


def test_an_unreadable_photo_raises_or_is_reported(detector, album):
    (album / "b.PNG").write_text("no photo")
    assert "b.PNG" in refusal(detector, album)
    errors = []
    assert [result.source.name for result in detector.stream(album, errors.append)] == ["a.png", "ç.png"]
    assert ["b.PNG" in str(error) for error in errors] == [True]


def test_a_long_list_lets_go_of_pixels_and_can_still_plot(detector, album, clip, monkeypatch):
    kept = detector([album, clip])
    monkeypatch.setattr(detect, "KEPT_IMAGE_BYTES", 0)
    for result, original in zip(detector([album, clip]), kept, strict=True):
        assert result.pixels is None
        assert np.array_equal(result.plot(), original.plot())


def test_a_result_does_not_replace_its_photo(detector, album, photo):
    (result,) = detector(album / "a.png")
    assert "original photo" in refusal(result.save, album / "sub" / ".." / "a.png")
    result.save(album / "drawn.png")
    assert np.array_equal(read_photo(album / "drawn.png"), result.plot())
    assert not np.array_equal(result.plot(), photo)


def input_shapes(monkeypatch):
    """A list that gets the shape of every batch that a network runs."""
    shapes, forward = [], Network.forward
    monkeypatch.setattr(Network, "forward", lambda self, x: shapes.append(tuple(x.shape)) or forward(self, x))
    return shapes


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [(2, 3, 24, 48), (1, 3, 32, 32)]),
        ({"size": 64}, [(2, 3, 32, 64), (1, 3, 64, 56)]),
        ({"size": (64, 64)}, [(3, 3, 64, 64)]),
        ({"size": 64, "resize": "stretch"}, [(3, 3, 64, 64)]),
    ],
)
def test_photos_are_padded_only_to_the_stride_and_keep_their_order(zoo, photo, options, expected, monkeypatch):
    photos, detector = [photo[:40], photo[:, :50], photo[20:60]], yc.Detector(zoo, device="cpu", **options)
    alone = [detector(each)[0] for each in photos]
    shapes = input_shapes(monkeypatch)
    assert_same_results(detector(photos), alone)
    assert shapes == expected


def test_a_stretched_model_gives_boxes_in_the_photos_pixels(zoo, photo):
    zoo.resize = "stretch"
    small = resizing.resize(photo[:32], (32, 48))
    (result,), (plain,) = yc.Detector(zoo, device="cpu")(photo[:32]), yc.Detector(zoo, device="cpu")(small)
    assert len(result) > 0
    torch.testing.assert_close(result.boxes, plain.boxes * torch.tensor([2, 1, 2, 1]))
    assert len(yc.Detector(zoo, device="cpu", resize="letterbox")(photo[:32])[0]) != len(result)


def test_the_models_kind_of_nms_is_followed(zoo, photo):
    images = as_batch(photo)
    (plain,) = yc.Detector(zoo, iou_thres=0.1, device="cpu").run_batch(images).counts
    zoo.architecture = replace(zoo.architecture, nms_kind="diounms", beta_nms=0.8)
    found = yc.Detector(zoo, iou_thres=0.1, device="cpu").run_batch(images)
    with torch.no_grad():
        expected = yc.reference.postprocess(zoo(images), zoo.spec, iou_thres=0.1, diou_beta=0.8)
    assert found.indices.equal(expected.indices)
    assert found.counts != plain


def test_bgr_turns_arrays_but_not_files(detector, zoo, album, photo):
    flipped = photo[..., ::-1].copy()
    results = [
        *detector([flipped, album / "a.png"], bgr=True),
        *yc.Detector(zoo, device="cpu", bgr=True).stream(flipped),
    ]
    assert_same_results(results, detector(photo) * 3)
    assert all(np.array_equal(result.image, photo) for result in results)


@pytest.mark.parametrize(
    "selection",
    [
        {"conf_thres": 0.5},
        {"iou_thres": 0.1},
        {"max_det": 2},
        {"classes": "cat"},
        {"agnostic": True, "iou_thres": 0.1},
        {"multi_label": True},
    ],
    ids=lambda selection: next(iter(selection)),
)
def test_options_for_one_call_do_not_stay(detector, zoo, photo, selection):
    (before,), expected = detector(photo), yc.Detector(zoo, device="cpu", **selection)(photo)
    assert_same_results([*detector(photo, **selection), *detector.stream(photo, **selection)], expected * 2)
    assert len(expected[0]) != len(before) == len(detector(photo)[0])


def test_options_for_one_call_are_checked_at_once(detector, zoo, photo):
    assert "conf_thres" in refusal(detector.stream, photo, conf_thres=50)
    with pytest.raises(TypeError, match="unknown option 'conf'; the options are conf_thres"):
        detector(photo, conf=0.5)
    assert_same_results(yc.Detector(zoo, device="cpu", classes=[0])(photo, classes=None), detector(photo))


@pytest.mark.parametrize("wrap", [lambda feed: feed, lambda feed: [feed]])
def test_at_batch_one_a_result_comes_before_the_next_frame_is_asked_for(zoo, album, photo, wrap):
    def feed():
        for source in (photo, album / "a.png", photo, photo):
            events.append("frame")
            yield source

    events = []
    for _ in yc.Detector(zoo, batch_size=1).stream(wrap(feed())):
        events.append("result")
    assert events == ["frame", "result"] * 4


def test_threads_may_share_a_detector(detector, photo):
    jobs = [(photo[: 24 + 8 * (job % 5)], 1 + job % 7) for job in range(24)]
    with ThreadPoolExecutor(4) as pool:
        shared = list(pool.map(lambda job: detector(job[0], max_det=job[1])[0], jobs))
    for result, (image, max_det) in zip(shared, jobs, strict=True):
        assert result.boxes.equal(detector(image, max_det=max_det)[0].boxes)


def test_an_export_takes_other_names_but_no_other_size(detector, photo):
    pytest.importorskip("onnxruntime")
    export = ZOO_WEIGHTS.with_name("exported-0.1.0.onnx")
    (result,) = yc.Detector(export, (32, 48), device="cpu", names=["a", "b", "c"])(photo)
    assert_same_results([result], detector(photo))
    assert result.names == ["a", "b", "c"]
    assert "this one's is 32x48" in refusal(yc.Detector, export, 48)
    assert "leave cfg out" in refusal(yc.Detector, export, cfg="tiny")


def test_the_manuals_lines(darknet, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CUDA_WEIGHTS_URL", darknet.resolve().as_uri())
    shutil.copy(darknet / "images/dog.jpg", tmp_path)
    frame = read_photo(darknet / "images/person.jpg")[..., ::-1]
    write_clip(tmp_path / "clip.mp4", [frame[:64, :96]] * 2)
    names = run_python_blocks("docs/detector.md", frame=frame, frames=iter([frame]))
    assert [row["name"] for row in names["people"].to_records()] == ["person"]
    assert {row["name"] for row in names["result"].to_records()} >= {"person", "dog"}
    assert names["own"][0].names == ["thing"]


def test_a_missing_file_is_raised_after_the_results_before_it(detector, album):
    results, error = read_until_error(detector.stream([album, album / "gone.jpg", album]))
    assert (len(results), "gone.jpg: no such file" in error) == (3, True)


def test_a_label_of_a_result_can_be_the_class_to_keep(detector, photo):
    label = detector(photo)[0].labels[0]
    for wanted in (label, label.numpy()[()]):
        assert detector(photo, classes=wanted)[0].labels.unique().tolist() == [label.item()]
