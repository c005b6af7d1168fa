import pytest

from yolo_cuda.common.class_names import match_classes, read_names

DARKNET = ["motorbike", "aeroplane", "sofa", "pottedplant", "diningtable", "tvmonitor"]
COCO = ["motorcycle", "airplane", "couch", "potted plant", "dining table", "tv"]


@pytest.mark.parametrize(
    ("names", "others", "expected"),
    [
        (DARKNET, COCO[::-1], [5, 4, 3, 2, 1, 0]),
        (COCO, DARKNET[::-1], [5, 4, 3, 2, 1, 0]),
        (["Traffic_Light", "TV monitor", "stop-sign"], ["stop sign", "traffic light", "tv"], [1, 2, 0]),
        (["circle", "square", "zebra"], ["circle", "square", "triangle"], [0, 1, -1]),
        (["A", "a", "b"], ["a", "B"], [-1, 0, 1]),
        (["cat"], ["Cat", "CAT"], [-1]),
        (["A-", "1-5", "-1"], ["A", "15", "1"], [-1, -1, -1]),
        (["0", "1", "2"], ["cat", "dog"], [0, 1, -1]),
        (["cat", "dog"], ["0", "1", "2"], [0, 1]),
        (["0", "1", "2"], ["1", "2"], [-1, 0, 1]),
        (["cell"], ["cell", "cell"], [1]),
        (["cell", "cell"], ["cell", "cell"], [0, 1]),
    ],
)
def test_classes_go_by_name_and_by_number_only_without_names(names, others, expected):
    assert match_classes(names, others) == expected


def test_of_a_repeated_name_the_class_in_use_is_taken():
    assert match_classes(["cell"], ["cell", "cell"], used=[0]) == [0]


@pytest.mark.parametrize(
    ("text", "names", "compact"),
    [
        ("cat\n\ndog\nbird\n\n", ["cat", "1", "dog", "bird"], ["cat", "1", "dog", "bird"]),
        ("cat \r\n\r\ndog\r\n\r\nbird", ["cat", "1", "dog", "3", "bird"], ["cat", "dog", "bird"]),
        ("\ncat\ndog", ["0", "cat", "dog"], ["cat", "dog"]),
        ("0\nA\n", ["0", "A"], ["0", "A"]),
        (" \n", [], []),
    ],
)
def test_a_blank_line_holds_its_number(text, names, compact, tmp_path):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert read_names(tmp_path / "classes.txt") == names
    assert read_names(tmp_path / "classes.txt", skip_spacing=True) == compact
