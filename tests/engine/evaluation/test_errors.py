"""Precision, recall, the best confidence and the report."""

import csv
import json
import tracemalloc

import numpy as np
import pytest
from matplotlib.text import Text

import yolo_cuda as yc
from tests.data.samples import photo, write
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.engine.evaluation import photos as photos_module
from yolo_cuda.engine.evaluation.metrics import score
from yolo_cuda.engine.evaluation.mistakes import find_outcomes
from yolo_cuda.engine.evaluation.photos import SplitPhotos
from yolo_cuda.engine.evaluation.report import REPORT_FILES, write_report
from yolo_cuda.media.photos import photo_info
from yolo_cuda.reports.plots import confusion_matrix
from yolo_cuda.reports.progress import Display

NAMES = [r"$\frac{$", '=1+1,"x"', "_unused"]
A, B, C, NOWHERE = (0, 0, 20, 20), (30, 0, 50, 20), (0, 30, 20, 50), (50, 50, 60, 60)


def coco_split(folder, names, files, boxes):
    """`boxes` holds rows of photo, xyxy, label and whether it is a crowd."""
    for file in files:
        photo(folder / file, (64, 64))
    content = {
        "images": [{"id": index, "file_name": file} for index, file in enumerate(files)],
        "categories": [{"id": label, "name": name} for label, name in enumerate(names)],
        "annotations": [
            {"id": number, "image_id": image, "category_id": label, "bbox": [x, y, x2 - x, y2 - y], "iscrowd": crowd}
            for number, (image, (x, y, x2, y2), label, crowd) in enumerate(boxes, 1)
        ],
    }
    return Dataset(write(folder / "labels.json", json.dumps(content))).read("all")


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    boxes = [(0, A, 0, 0), (0, B, 1, 0), (0, C, 0, 1), (1, A, 0, 0), (1, B, 0, 0), (1, C, 1, 0)]
    split = coco_split(tmp_path_factory.mktemp("example"), NAMES, ["a.png", "=b,1.png", "empty.png"], boxes)
    detections = [
        (0, *A, 0.9, 0),
        (0, *A, 0.8, 0),  # a second time
        (0, 2, 32, 8, 38, 0.85, 0),  # in the crowd
        (1, *B, 0.75, 1),  # the wrong class
        (1, *A, 0.7, 0),
        (0, *B, 0.6, 1),
        (2, *NOWHERE, 0.2, 2),
        (2, *NOWHERE, 0.15, 0),
        (2, *A, 0.12, 0),
        (2, *B, 0.11, 0),
        (1, *C, 0.1, 1),  # found, but only below many false alarms
    ]
    return split, np.array(detections, float)


def rates(figures):
    return [figures[key] for key in ("precision", "recall", "F1")]


def test_rates_at_the_best_confidence(example):
    figures = score(example[0], NAMES, example[1]).to_dict()
    assert figures["best_conf"] == 0.4  # halfway between the last hit and the next false alarm
    assert rates(figures) == pytest.approx([3 / 5, 3 / 5, 3 / 5])
    assert [rates(each) for each in figures["per_class"]] == [pytest.approx([2 / 3] * 3), [1 / 2] * 3]


def test_the_best_confidence_is_never_below_what_was_looked_at(example):
    split, detections = example
    assert score(split, NAMES, detections[:1], conf_thres=0.8).best_conf == 0.85
    assert rates(score(split, NAMES, detections[:0]).to_dict()) == [0, 0, 0]


def test_confusions_have_a_background(example):
    split, detections = example
    outcomes = find_outcomes(split, detections, score(split, NAMES, detections).matches, 0.18)
    counts, ticks = confusion_matrix(outcomes, NAMES)
    assert ticks == [*NAMES, "background"]
    assert counts.tolist() == [[2, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0]]


def test_the_report_names_each_error_and_keeps_names_as_text(example, tmp_path, monkeypatch):
    split, detections = example
    monkeypatch.chdir(split.photos[0].parent)
    monkeypatch.setattr(split, "photos", [path.relative_to(path.parent) for path in split.photos])
    write_report(tmp_path, split, NAMES, detections, score(split, NAMES, detections))
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(REPORT_FILES)
    assert all(photo_info(tmp_path / name).is_drawing for name in REPORT_FILES if not name.endswith(".csv"))
    photos, errors = (
        [*csv.reader((tmp_path / name).read_text("utf-8").splitlines())] for name in ("photos.csv", "errors.csv")
    )
    assert photos == [
        ["photo", "errors", "found", "missed", "false_alarm", "wrong_class"],
        ["'=b,1.png", "2", "1", "1", "0", "1"],
        ["a.png", "1", "2", "0", "1", "0"],
        ["empty.png", "0", "0", "0", "0", "0"],
    ]
    assert errors == [
        ["photo", "error", "true_class", "detected_class", "score", "x1", "y1", "x2", "y2"],
        ["a.png", "false alarm", "", NAMES[0], "0.8", "0.0", "0.0", "20.0", "20.0"],
        ["'=b,1.png", "wrong class", NAMES[0], "'" + NAMES[1], "0.75", "30.0", "0.0", "50.0", "20.0"],
        ["'=b,1.png", "missed", "'" + NAMES[1], "", "", "0.0", "30.0", "20.0", "50.0"],
    ]


def test_many_classes_need_little_memory_and_few_are_named(tmp_path, monkeypatch):
    count = 150
    names, files = [f"class {label}" for label in range(count)], [f"{index}.png" for index in range(count)]
    split = coco_split(tmp_path, names, files, [(index, A, index, 0) for index in range(count)])
    detections = np.array([(index, *A, 0.9, index - (index > 140)) for index in range(count)], float)
    tracemalloc.start()
    scores = score(split, names, detections)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4e6  # a table of all photos and classes takes 25 MB
    assert rates(scores.to_dict()) == pytest.approx([141 / 150] * 3)

    figures = {}
    monkeypatch.setattr("yolo_cuda.reports.plots.save_figure", lambda figure, path: figures.update({path.stem: figure}))
    write_report(tmp_path / "out", split, names, detections, scores)
    named = {
        stem: {text.get_text() for text in figure.findobj(Text) if text.get_text().startswith("class ")}
        for stem, figure in figures.items()
    }
    assert {stem: len(texts) for stem, texts in named.items()} == {
        "confusion": 20,
        "precision_recall": 10,
        "confidence": 10,
    }
    assert named["confusion"] >= set(names[140:])


def test_kept_photos_are_decoded_once_and_give_the_same_rows(tmp_path, zoo, monkeypatch):
    for index, size in enumerate([(96, 64), (40, 64), (96, 30), (96, 64)]):
        photo(tmp_path / f"{index}.png", size)
        write(tmp_path / f"{index}.txt", "0 0.5 0.5 0.2 0.2")
    split, detector, reads = Dataset(tmp_path).read("all"), yc.Detector(zoo, device="cpu", batch_size=2), []
    expected = [
        (index, *box, score, label)
        for index, found in enumerate(detector(split.photos))
        for box, score, label in zip(found.boxes, found.scores, found.labels, strict=True)
    ]
    read_photo = photos_module.read_photo
    monkeypatch.setattr(photos_module, "read_photo", lambda path: reads.append(path) or read_photo(path))
    for cache_bytes, decoded in ((0, 8), (5000, 6), (10**6, 4)):
        reads.clear()
        photos = SplitPhotos(split, cache_bytes=cache_bytes)
        for _ in range(2):
            np.testing.assert_allclose(photos.detect(detector, Display(quiet=True)), expected, atol=1e-3)
        assert len(reads) == decoded
