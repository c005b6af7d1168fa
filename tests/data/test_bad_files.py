import json
import os
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data import samples, trees
from tests.data.samples import TRUTH, photo, read_all, voc_text, write
from tests.data.trees import cvat_text, labelme_text
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.data.formats.parsing import MAX_LABEL_BYTES
from yolo_cuda.utils.errors import InputError

LABEL, XML, JSON = "labels/train/a.txt", "train/a.xml", "train/_annotations.coco.json"


def errors_of(path):
    try:
        return read_all(path)[0].messages(errors=True)
    except InputError as error:
        return [str(error)]


def coco_with(**changes):
    content = samples.coco_content(TRUTH["train"])
    content["annotations"][1] |= changes
    return json.dumps(content)


def cvat(root):
    trees.cvat(root, TRUTH["train"])
    return root


def labelme(root):
    trees.labelme(root, TRUTH["train"])
    return root


def case(layout, file, text, expected):
    return pytest.param(layout, file, text, expected, id=f"{layout.__name__}: {expected}")


@pytest.mark.parametrize(
    ("layout", "file", "text", "expected"),
    [
        case(samples.plain, LABEL, "\n0 .5 .5 .1", ", line 2: expected `class cx cy w h`"),
        case(samples.plain, LABEL, "0 .5 .5 .1 .1 37.5", "line 1: rows of six values are neither"),
        case(samples.plain, LABEL, "0 0,5 0,5 0,1 0,1", "line 1: '0,5' is not a number; decimals take a point"),
        case(samples.plain, LABEL, "0 30 16 10 10", "line 1: 30 looks like pixels"),
        case(samples.plain, LABEL, "0 nan .5 .1 .1", "'nan' is not a usable number"),
        case(samples.plain, LABEL, "3 .5 .5 .1 .1", "class 3 has no name"),
        case(samples.plain, LABEL, "0.5 .5 .5 .1 .1", "class '0.5' is not a whole number"),
        case(samples.plain, LABEL, "0 .5 .5 -.1 .1", "negative width"),
        case(samples.plain, LABEL, "0 1.5 .5 .1 .1", "lies outside the 64x32 photo"),
        case(samples.plain, "images/train/a.jpg", "<html>", "not a photo"),
        case(samples.voc_beside, XML, "<annotation>\n<object>", "line 2: not valid XML"),
        case(samples.voc_beside, XML, voc_text([(1, 1, "x", 9, 0)]), "line 3: 'x' is not a number"),
        case(samples.voc_beside, XML, voc_text([(1, 1, "", 9, 0)]), "line 3: the object has no <bndbox> with <xmax>"),
        case(samples.voc_beside, XML, voc_text([(1, 1, 9, 9, 0)], (640, 320)), "are for a photo of 640x320"),
        case(samples.voc_beside, XML, voc_text([(0.1, 0.1, 0.9, 0.9, 0)]), "takes pixels, not fractions"),
        case(samples.voc_beside, XML, '<?xml version="1.0" encoding="gbk"?><a/>', "encoding is not supported"),
        case(samples.voc_beside, "train/gone.xml", voc_text([]), "there is no photo for it"),
        case(samples.voc_beside, "val/a.xml", voc_text([]), "no photo for it; another XML file describes"),
        case(samples.voc, "VOC2012/ImageSets/Main/val.txt", "c\ngone", "line 2: no XML file for 'gone'"),
        case(samples.coco_beside, JSON, '{"images":\n[', "line 2: not valid JSON"),
        case(samples.coco_beside, JSON, '{"images":' + "[" * 100_000, "nested too deeply"),
        case(samples.coco_beside, JSON, coco_with(bbox=[1, 2, 3]), "annotations[1]: bbox must be"),
        case(samples.coco_beside, JSON, coco_with(category_id=4), "annotations[1]: category_id 4 is not among"),
        case(samples.coco_beside, JSON, coco_with(image_id=[]), "annotations[1]: image_id a list is not among"),
        case(samples.coco_beside, JSON, coco_with().replace('"id": 11', '"id": 10'), "images[1]: id 10 is used twice"),
        case(samples.coco_beside, JSON, coco_with().replace("a.jpg", "gone.jpg"), "gone.jpg: no such file"),
        case(samples.lists, "val.txt", "my photos/a.jpg 1,2,3,4", "line 1: expected x1,y1,x2,y2,class"),
        case(samples.lists, "val.txt", "my photos/a.jpg 1,2,3,4,0\ngone.jpg 1,2,3,4,0", "line 2: "),
        case(samples.roboflow, "data.yaml", "train: [\nval", "not valid YAML"),
        case(samples.roboflow, "data.yaml", "train: " + "[" * 5000, "nested too deeply"),
        case(samples.roboflow, "data.yaml", "train: train\nnames:\n 0: a\n 0: b", "line 4: not valid YAML ('0' is"),
        case(samples.roboflow, "data.yaml", "train: train\nnames: {0: a, 2: b}", "1 is missing"),
        case(samples.roboflow, "data.yaml", "train: train\nnc: 2\nnames: [a, b, c]", "count is 2, but there are 3"),
        case(samples.roboflow, "data.yaml", "train: train\nnc: 1e9", "from 1 to 10,000"),
        case(samples.roboflow, "data.yaml", "train: gone", "train is 'gone', but there is no"),
        case(samples.roboflow, "data.yaml", "path: gone\ntrain: x", "path is 'gone', but there is no such folder"),
        case(samples.coco_beside, JSON, "", "line 1: not valid JSON"),
        case(samples.coco_beside, JSON, coco_with().replace("a.jpg", r"a\n.jpg"), r"a\n.jpg: no such file"),
        case(samples.coco, "annotations/instances_more.json", "```json", "line 1: not valid JSON"),
        case(samples.plain, "annotations.xml", "", "line 1: not valid XML"),
        case(cvat, "annotations.xml", cvat_text('<image name="a.jpg"><box/></image>'), "line 3: the <box> has no xtl"),
        case(labelme, "a.json", labelme_text([("star", "cat", [])]), "shapes[0]: the shape_type 'star' is not known"),
        case(samples.darknet, "obj.data", "train train.txt", "line 1: expected `key = value`"),
    ],
)
def test_a_fault_is_named_with_its_file_and_cause(layout, file, text, expected, tmp_path):
    path = layout(tmp_path)
    write(tmp_path / file, text)
    (message,) = errors_of(path)
    assert message.startswith(str(tmp_path / file))
    assert expected in message


def test_all_faults_are_found_in_one_pass_and_only_their_photos_are_left_out(tmp_path):
    write(samples.plain(tmp_path) / LABEL, "x\n0 .5 .5 .1 .1\ny")
    cut = tmp_path / "images/val/c.jpg"
    cut.write_bytes(cut.read_bytes()[:-300])
    dataset, rows = read_all(tmp_path)
    assert (sorted(rows["train"]), rows["val"]) == (["b é 猫", "empty"], {})
    assert "c.jpg: damaged photo" in dataset.messages(errors=True)[2]
    with pytest.raises(InputError, match=r"a\.txt, line 1: .* \(and 2 more"):
        dataset.raise_errors()


def test_a_missing_photo_is_not_replaced_by_its_namesake(tmp_path):
    for name in ("train/a.jpg", "train/b.jpg", "c.jpg"):
        photo(tmp_path / name)
    path = write(tmp_path / "list.txt", "".join(f"train/{stem}.jpg 1,1,9,9,0\n" for stem in "abc"))
    assert errors_of(path) == [f"{path}, line 3: {tmp_path}/train/c.jpg: no such file"]


def test_validation_photos_do_not_stand_in_for_lost_training_photos(tmp_path):
    write(samples.lists(tmp_path) / "train.txt", "")
    with pytest.raises(InputError, match="no split to train on, only val"):
        Dataset(tmp_path).read_for_training("train")


def test_yaml_runs_nothing(tmp_path):
    mark = tmp_path / "ran"
    text = f"train: gone\ndownload: touch {mark}\nnames: !!python/object/apply:os.system ['touch {mark}']"
    assert "its download key is never run" in errors_of(write(tmp_path / "data.yaml", text))[0]
    assert not mark.exists()


def test_yaml_aliases_are_not_expanded(tmp_path):
    levels = "".join(f"l{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 9)}]\n" for n in range(30))
    path = write(tmp_path / "data.yaml", f"l0: &l0 x\n{levels}train: *l30\nnames: *l30")
    assert errors_of(path)[0].endswith("got a list")


@pytest.mark.parametrize("entity", ['"dog"', 'SYSTEM "name.txt"'])
def test_xml_entities_are_not_expanded(entity, tmp_path):
    write(samples.voc_beside(tmp_path) / "train/name.txt", "dog")
    write(tmp_path / XML, f"<!DOCTYPE a [<!ENTITY e {entity}>]>" + voc_text([(1, 1, 9, 9, 0)], names=["&e;"]))
    assert errors_of(tmp_path) == [f"{tmp_path / XML}, line 1: XML entities are never expanded"]


def test_limits(tmp_path):
    samples.yolo_files(tmp_path)
    os.truncate(tmp_path / LABEL, MAX_LABEL_BYTES + 1)
    write(tmp_path / "labels/val/c.txt", "4000000000 .5 .5 .1 .1")
    too_long, too_many = errors_of(tmp_path)
    assert "bytes is above the limit" in too_long
    assert "above the limit of 10,000 classes" in too_many


def test_pipes_and_looping_links_do_not_hang(tmp_path):
    (samples.plain(tmp_path) / LABEL).unlink()
    os.mkfifo(tmp_path / LABEL)
    (tmp_path / "images/train/again").symlink_to(tmp_path / "images")
    assert errors_of(tmp_path) == [f"{tmp_path / LABEL}: not a regular file"]


TOKENS = [b"", b"\0", b"\n", b"\xff", b"-", b"1e999", b"9" * 5000, b"null", b"[]", b"{}", b'"', b"../", b"\\ud800"]
TOKENS += [b"&", b"*a", b": ", b"<", b",", b" ", b"\\u0000", b"/", b"\x1b[2J", b"? ", b"true"]
EDITS = st.tuples(st.floats(0, 1), st.integers(0, 12), st.sampled_from(TOKENS) | st.binary(max_size=3))


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        (samples.plain, LABEL),
        (samples.plain, "classes.txt"),
        (samples.ultralytics, "pets.yaml"),
        (samples.darknet, "obj.data"),
        (samples.darknet, "train.txt"),
        (samples.voc_beside, XML),
        (samples.voc, "VOC2012/ImageSets/Main/train.txt"),
        (samples.coco_beside, JSON),
        (samples.lists, "train.txt"),
        (cvat, "annotations.xml"),
        (labelme, "a.json"),
    ],
)
def test_damaged_files_are_read_or_refused_in_a_line(layout, file, tmp_path):
    path = layout(tmp_path)
    sound = (tmp_path / file).read_bytes()

    @settings(max_examples=int(os.environ.get("YOLO_CUDA_FUZZ", "60")), derandomize=True, deadline=None, database=None)
    @given(st.lists(EDITS, min_size=1, max_size=3))
    def check(edits):
        content = sound
        for where, length, token in edits:
            start = int(where * len(content))
            content = content[:start] + token + content[start + length :]
        (tmp_path / file).write_bytes(content)
        for message in errors_of(path):
            assert message.startswith(str(tmp_path))
            assert "\n" not in message
            assert len(message) < 1500

    check()


@pytest.mark.parametrize("layout", [samples.plain, samples.darknet, samples.voc, samples.coco, samples.lists])
def test_ten_times_the_photos_take_ten_times_the_calls(layout, tmp_path, monkeypatch):
    def calls(count):
        monkeypatch.setitem(TRUTH, "train", {f"p{index}": [(1, 1, 9, 9, index % 3)] for index in range(count)})
        path, events = layout(tmp_path / str(count)), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            assert len(read_all(path)[1]["train"]) == count
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 11 * calls(20)
