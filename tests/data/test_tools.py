"""Exports as the labelling tools write them."""

import json
import shutil

import pytest

from tests.data import samples, trees
from tests.data.samples import NAMES, TRUTH, photo, read_all, voc_text, write
from tests.data.trees import all_rows, cats, cvat_text, labelme_text, sides
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.utils.errors import InputError


def boxes_of(path, **options):
    dataset = Dataset(path, **options)
    rows = [row for rows in all_rows(dataset).values() for row in rows]
    assert dataset.messages(errors=True) == []
    return rows


def one_photo(root, text, names=None):
    photo(root / "images/a.jpg")
    write(root / "labels/a.txt", text)
    if names:
        write(root / "classes.txt", names)
    return root


BOX, SQUARE = (16, 8, 48, 24, "0"), "0 .25 .25 .75 .25 .75 .75 .25 .75"
FITS_BOTH = "0 .5 .5 .25 .25 .45 .4 .6 .45"


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("0 .5 .5 .5 .5 .87", 1),  # a confidence
        ("0 .5 .5 .5 .5 17", 1),  # a track id
        ("0 .5 .5 .5 .5 .87 17", 1),
        ("0 .5 .5 .5 .5 .4 .4 2 .6 .6 2", 1),  # keypoints with visibility
        ("0 .5 .5 .5 .5 .4 .4 .9 .6 .4 .8 .4 .6 .9 .6 .6 .7 .5 .5 .9 .87", 1),  # with confidences
        ("0 .5 .5 .5 .5" + " -1" * 10, 1),
        ("0 .5 .5 .5 .5 .4 .4 .6 .4 .5 .5 .4 .6 .6 .6 .3 .5 .7 .45", 1),  # as an outline they would cross
        (SQUARE, 1),
        (SQUARE + " .87", 1),
        ("0 .25 .25 .75 .25 .5 .75\n1 .25 .25 .5 .3 .75 .25 .75 .75 .3 .7", 2),  # of several lengths
        ("0 .75 .75 .25 .7 .3 .25 .7 .3", 1),  # as a box it would stick out
    ],
)
def test_long_yolo_rows_are_read_as_their_values_show(text, count, tmp_path):
    assert [row[:4] for row in boxes_of(one_photo(tmp_path, text))] == [BOX[:4]] * count


def test_where_two_readings_fit_both_are_named_and_either_can_be_chosen(tmp_path):
    with pytest.raises(InputError, match=r"a.txt, line 1: .* both a box .* keypoints .* polygon; .*--yolo-rows"):
        boxes_of(one_photo(tmp_path, FITS_BOTH))
    assert boxes_of(tmp_path, yolo_rows="box") == [(24, 12, 40, 20, "0")]
    assert boxes_of(tmp_path, yolo_rows="polygon") == [(16, 8, 38.4, 16, "0")]
    with pytest.raises(InputError, match="must be box or polygon"):
        Dataset(tmp_path, yolo_rows="keypoints")


@pytest.mark.parametrize(
    "text",
    [
        "0 .5 .5 .2 .4 .87 .93",
        "0 .5 .5 .2 .4 .87 .93 .5",
        "0 .5 .5 .5 .5 .4 .4 .6 .4 .5 .5 .4 .6 .6 .6 .3 .5 .7 .45\n1 .5 .5 .5 .4 .4 .45 .6 .45 .3 .6",
    ],
)
def test_further_columns_are_not_taken_for_a_polygon(text, tmp_path):
    with pytest.raises(InputError, match="fit both"):
        boxes_of(one_photo(tmp_path, text))


def test_a_list_may_name_other_files_than_photos(tmp_path):
    trees.yaml(tmp_path, cats(1))
    write(tmp_path / "train.txt", "./images/p0.jpg\n./images/Thumbs.db")
    assert len(boxes_of(tmp_path)) == 1
    assert read_all(tmp_path)[0].messages(errors=False)[0].endswith("so not used: './images/Thumbs.db'")


def test_the_whole_dataset_decides_what_one_split_holds(tmp_path):
    for split, text in (("train", "0 .5 .5 .5 .5 -1 -1 -1 -1"), ("val", FITS_BOTH)):
        one_photo(tmp_path / split, text)
    assert Dataset(tmp_path).read("val").boxes["xyxy"].tolist() == [[24, 12, 40, 20]]


@pytest.mark.parametrize("text", ["0 .5 .5 .2 .2 -0.7", "0 .5 .5 .2 .2 90\n0 .2 .2 .1 .1 90", "0 .93 .5 .5 .2 .2"])
def test_an_angle_or_a_leading_confidence_is_not_ignored(text, tmp_path):
    with pytest.raises(InputError, match="neither a box and a confidence nor a box and a track id"):
        boxes_of(one_photo(tmp_path, text))


def test_a_leading_confidence_shows_in_the_rows_that_only_it_explains(tmp_path):
    rows = [f"0 {confidence} .5 .4 .2 .2" for confidence in (0.4, 0.5, 0.6, 0.95)]
    with pytest.raises(InputError, match="neither a box and a confidence"):
        boxes_of(one_photo(tmp_path, "\n".join(rows)))


@pytest.mark.parametrize("keypoints", [".5 .5 2 .45 .45 2", "-1 -1 -1 -1"])
def test_keypoints_among_polygons_give_no_box(keypoints, tmp_path):
    rows = [SQUARE, SQUARE, "0 .25 .25 .75 .25 .5 .75", f"0 .5 .5 .2 .2 {keypoints}"]
    dataset, read = read_all(one_photo(tmp_path, "\n".join(rows)))
    assert read == {"all": {}}
    assert "a.txt, line 4: among polygons" in dataset.messages(errors=True)[0]


def test_image_sets_may_list_a_stem_that_ends_like_a_photo(tmp_path):
    trees.image_sets(tmp_path, {"a.png": trees.CAT, "a": [(1, 1, 9, 9, 0)]})
    assert boxes_of(tmp_path) == [(8, 4, 24, 20, "cat"), (1, 1, 9, 9, "cat")]


def test_duplicates_are_dropped_and_named(tmp_path):
    dataset = Dataset(one_photo(tmp_path, "0 .5 .5 .5 .5\n1 .5 .5 .5 .5\n0 0.50 .5 .5 .5"))
    assert dataset.read("all").boxes["label"].tolist() == [0, 1]
    assert "a.txt, line 3: a duplicate" in dataset.messages(errors=False)[0]


@pytest.mark.parametrize(
    ("names", "label", "name"),
    [("cat\n\ndog\nbird\n", 2, "dog"), ("cat\n\ndog\n\nbird", 2, "dog"), ("cat\n\ndog\n\nbird", 1, "dog")],
)
def test_a_blank_line_holds_its_number_unless_the_labels_show_double_spacing(names, label, name, tmp_path):
    assert boxes_of(one_photo(tmp_path, f"{label} .5 .5 .5 .5", names))[0][4] == name


def test_label_studio(tmp_path):
    write(one_photo(tmp_path, "0 .5 .5 .5 .5", "cat") / "notes.json", '{"categories": [{"id": 0, "name": "cat"}]}')
    dataset, rows = read_all(tmp_path)
    assert (rows, dataset.names, dataset.problems) == ({"all": {"a": [(16, 8, 48, 24, 0)]}}, ["cat"], [])


def test_cvat_rotation_in_voc_and_coco(tmp_path):
    turn = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    write(photo(tmp_path / "voc/b.jpg").with_suffix(".xml"), voc_text([(22, 12, 42, 20, 0)], extra=turn))
    content = samples.coco_content({"a": [(22, 12, 42, 20, 0), (2, 2, 22, 10, 0)]})
    for annotation, mask in zip(content["annotations"], ([], {"counts": "turned already"}), strict=True):
        annotation |= {"attributes": {"rotation": 270.0}, "segmentation": mask}
    write(photo(tmp_path / "coco/a.jpg").with_name("instances_default.json"), json.dumps(content))
    assert boxes_of(tmp_path) == [(28, 6, 36, 26, "cat")] * 2 + [(2, 2, 22, 10, "cat")]


def test_cvat_xml_shapes(tmp_path):
    photo(tmp_path / "images/Train/sub/a.jpg")
    photo(tmp_path / "images/Validation/frame_000001.PNG")
    body = """<image name="sub/a.jpg" subset="Train" width="64" height="32">
        <box label="dog" xtl="22" ytl="6" xbr="42" ybr="26" rotation="36.86989764584402"><attribute name="x"/></box>
        <ellipse label="cat" cx="20" cy="16" rx="10" ry="4" rotation="90"/>
        <polygon label="cat" points="1,2;9,3;4,8" group_id="1"/>
        <polygon label="cat" points="20,9;30,9;25,12" group_id="1"/>
        <mask label="zebra" rle="0, 12" left="3" top="4" width="4" height="3"/>
        <tag label="dog"/><points label="dog" points="1,1"/>
    </image><image name="frame_000001" subset="Validation"/>"""
    dataset, rows = read_all(write(tmp_path / "annotations.xml", cvat_text(body)))
    expected = [(18, 2, 46, 30, 1), (16, 6, 24, 26, 0), (1, 2, 30, 12, 0), (3, 4, 7, 7, 2)]
    assert (rows, dataset.names) == ({"train": {"a": expected}, "val": {"frame_000001": []}}, NAMES)
    (message,) = dataset.messages(errors=False)
    assert message.endswith("a points shape encloses nothing, so it gives no box")


def test_cvat_xml_for_video(tmp_path):
    for frame in range(3):
        photo(tmp_path / f"images/frame_00000{frame}.PNG")
    box = '<box frame="{}" outside="{}" xtl="1" ytl="2" xbr="9" ybr="8"/>'
    write(tmp_path / "annotations.xml", cvat_text(f'<track label="dog">{box.format(1, 0)}{box.format(2, 1)}</track>'))
    assert list(read_all(tmp_path)[1]["all"].values()) == [[], [(1, 2, 9, 8, 1)], []]


def test_labelme_shapes(tmp_path):
    photo(tmp_path / "photos/a.jpg")
    shapes = [
        ("rectangle", "dog", [[24, 20], [8, 4]]),
        ("circle", "cat", [[30, 16], [33, 20]]),
        ("polygon", "cat", [[1, 2], [9, 3], [4, 8]], 7),
        ("polygon", "cat", [[20, 9], [30, 9], [25, 12]], 7),
        ("point", "nose", [[3, 3]]),
    ]
    write(tmp_path / "json/renamed.json", labelme_text(shapes, "..\\photos\\a.jpg"))
    dataset, rows = read_all(tmp_path)
    expected = [(8, 4, 24, 20, 1), (25, 11, 35, 21, 0), (1, 2, 30, 12, 0)]
    assert (rows, dataset.names) == ({"all": {"a": expected}}, ["cat", "dog"])
    assert "renamed.json, shapes[4]: a point shape" in dataset.messages(errors=False)[0]


@pytest.mark.parametrize("name", ["default", "batch", "val", "Test"])
def test_one_split_trains_under_any_name(name, tmp_path):
    trees.image_sets(tmp_path / "voc", cats(5))
    (tmp_path / "voc/ImageSets/Main/default.txt").rename(tmp_path / f"voc/ImageSets/Main/{name}.txt")
    trees.yaml(tmp_path / "yolo", cats(5))
    (tmp_path / "yolo/train.txt").rename(tmp_path / f"yolo/{name}.txt")
    write(tmp_path / "yolo/data.yaml", f"{name}: {name}.txt\npath: .\nnames: {NAMES}")
    for folder in ("voc", "yolo"):
        assert [len(side) for side in sides(Dataset(tmp_path / folder))] == [4, 1]


@pytest.mark.parametrize(
    "text",
    [
        "train: /content/pets/train/images\nval: /content/pets/valid/images",
        "train: C:\\data\\pets\\train\\images\nval: 'C:\\data\\pets\\valid\\images\\'",
        "train: pets/train/images\nval: pets/valid",
        "path: /content/datasets/pets\ntrain: train/images\nvalidation: ./valid/images/",
        "path: ''\ntrain: [train/images/a.jpg, lists/rest.txt]\nval: link",
    ],
)
def test_the_forms_of_a_yaml_entry(text, tmp_path):
    root = samples.roboflow(tmp_path / "moved")
    write(root / "lists/rest.txt", "/old/train/images/b é 猫.jpg\n/old/train/images/empty.jpg\n")
    (root / "link").symlink_to("valid/images")
    dataset, rows = read_all(write(root / "data.yaml", f"{text}\nnames: {NAMES}"))
    assert (rows, dataset.messages(errors=False)) == (TRUTH, [])


def test_an_absent_folder_is_not_answered_by_another(tmp_path):
    trees.yolo(tmp_path, cats(2))
    for text in ("train: images\nval: /old/val/images", "train: [images, /old/more/images]"):
        with pytest.raises(InputError, match="but there is no /old"):
            read_all(write(tmp_path / "data.yaml", text))


def test_roboflow_names_folders_that_it_does_not_export(tmp_path):
    path = samples.roboflow(tmp_path) / "data.yaml"
    write(path, path.read_text() + "test: ../test/images\n")
    dataset, rows = read_all(tmp_path)
    assert (rows, dataset.messages(errors=True)) == (TRUTH, [])
    assert dataset.messages(errors=False)[0].endswith("so there is no test split")
    shutil.rmtree(tmp_path / "valid")
    assert Dataset(tmp_path).holds_out
