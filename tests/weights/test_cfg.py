import pytest

from tests.models.support import ZOO_CFG, refusal
from yolo_cuda.weights.cfg.reader import parse_cfg, read_cfg
from yolo_cuda.weights.cfg.writer import format_cfg

ZOO = parse_cfg(ZOO_CFG, "zoo.cfg")
NEW_COORDS = ZOO_CFG.replace("activation=linear\n\n[yolo]", "activation=logistic\n\n[yolo]\nnew_coords=1")


def test_the_spec_comes_from_masks_and_strides():
    assert ZOO.spec.anchors == (((12, 16), (24.5, 14)), ((4, 6), (8, 5), (12, 16)))
    assert (ZOO.spec.strides, ZOO.spec.scale_xy, ZOO.input_size, ZOO.size_step) == ((8, 4), (1.1, 1), (32, 48), 8)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + ZOO_CFG,
        ZOO_CFG.replace("\n", "\r\n"),
        ZOO_CFG.replace("\n", "\r"),
        ZOO_CFG.replace("=", " =\t").replace("\n", " \n  "),
        ZOO_CFG.replace("filters=8", "filters=8 # größer\n; filters=9"),
        ZOO_CFG.replace("24.5,14", "24.5,14,"),
        ZOO_CFG.replace("[convolutional]", "[conv]").replace("[net]", "[network]"),
        ZOO_CFG.replace("size=5", "size=5\nsize=5\ndilation=1\nstopbackward=1\nstride_x=1\nstride_y=1"),
        ZOO_CFG.replace("batch=64", "batch=1\nbatch=64\ntry_fix_nan=1") + "iou_loss=ciou\nbeta_nms=0.9\nmax=200",
    ],
    ids=["bom", "crlf", "cr", "spaces", "comments", "comma", "aliases", "neutral keys", "training keys"],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "a.cfg").write_bytes(text.encode())
    assert read_cfg(tmp_path / "a.cfg") == ZOO


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("[avgpool]", "[reorg]", "[reorg] is not supported"),
        ("activation=mish", "activation=selu", "activation=selu in [convolutional] is not supported"),
        ("groups=12", "dilation=2", "dilation=2 in [convolutional] is not supported"),
        ("groups=12", "share_index=2", "share_index=2 in [convolutional] is not supported"),
        ("from=4", "weights_type=per_feature\nfrom=4", "weights_type=per_feature in [shortcut] is not supported"),
        ("ignore_thresh=.7", "nms_kind=cornersnms", "nms_kind=cornersnms in [yolo] is not supported"),
        ("ignore_thresh=.7", "beta_nms=0\nnms_kind=diounms", "must be above 0"),
        ("letter_box=1", "letter_box=yes", "must hold numbers"),
        ("ignore_thresh=.7", "new_coords=0.5", "must be a whole number"),
        ("filters=8", "Filters=8", "Filters=8 in [convolutional] is not supported"),
        ("filters=8", "filters=8\nfilters=9", "is set again to another value"),
        ("filters=8", "filters=eight", "must hold numbers"),
        ("filters=8", "filters 8", "expected key=value"),
        ("filters=8", "filters=1e12", "must be one number from 1 to"),
        ("width=48", "width=nan", "must be finite"),
        ("layers=-1,8", "layers=-1,80", "must name layers before this one"),
        ("from=4", "from=4,5", "names several layers"),
        ("mask=2,3", "mask=2,4", "asks for anchors outside"),
        ("mask=2,3", "mask=-1,3", "asks for anchors outside"),
        ("channels=3", "channels=4", "the choices are 3, 1"),
        ("[route]\nlayers=-1,8", "[route]\nlayers=-1,0", "joins outputs of different sizes: 6x8x12, 8x16x24"),
        ("[route]\nlayers=-3", "[route]\nlayers=-1", "reads the [yolo] layer 17"),
        ("[convolutional]\nfilters=16", "[convolutional]\nfilters=255", "2 anchors and 3 classes need filters=16"),
    ],
)
def test_a_fault_is_refused_by_name_and_line(old, new, cause):
    line = ZOO_CFG[: ZOO_CFG.index(old)].count("\n") + 1
    message = refusal(parse_cfg, ZOO_CFG.replace(old, new, 1), "a.cfg")
    assert message.startswith(f"a.cfg, line {line}: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "starts with a [net] section"),
        (ZOO_CFG.partition("[yolo]")[0], "no [yolo] section"),
        (ZOO_CFG.replace("classes=3", "classes=4", 1), "differs from classes=4"),
        (ZOO_CFG.replace("width=48", "width=47"), "does not tile"),
        (ZOO_CFG.replace("[yolo]", "[yolo]\nnew_coords=1"), "activation=logistic"),
        (ZOO_CFG + "[dropout]\n" * 2000, "layers is above the limit of 2,000"),
        (
            ZOO_CFG.replace("filters=8", "filters=1000000").replace("size=3", "size=99", 2),
            "parameters, above the limit",
        ),
        (ZOO_CFG.replace("# 4\n", "[upsample]\nstride=255\n" * 2), "above the limit of 2,147,483,648 values"),
        ("#" * (2**20 + 1), "bytes is above the limit"),
    ],
    ids=lambda value: value[-24:],
)
def test_whole_files_are_refused(tmp_path, text, cause):
    (tmp_path / "a.cfg").write_text(text)
    message = refusal(read_cfg, tmp_path / "a.cfg")
    assert "a.cfg" in message
    assert cause in message


def test_the_net_section_says_how_photos_are_fed():
    assert (ZOO.resize, ZOO.flip) == ("letterbox", True)
    other = parse_cfg(ZOO_CFG.replace("letter_box=1", "flip=0"), "a.cfg")
    assert (other.resize, other.flip) == ("stretch", False)


def test_new_coords_leaves_the_sigmoid_to_decode():
    architecture = parse_cfg(NEW_COORDS, "a.cfg")
    assert (architecture.spec.wh, architecture.layers) == ("square", ZOO.layers)


@pytest.mark.parametrize(
    ("lines", "beta"),
    [
        ("", None),
        ("beta_nms=0.9", None),
        ("nms_kind=greedynms\nbeta_nms=0.9", 0.6),
        ("nms_kind=diounms", 0.6),
        ("nms_kind=diounms\nbeta_nms=0.9", 0.9),
    ],
)
def test_the_last_head_sets_the_kind_of_nms(lines, beta):
    architecture = parse_cfg(ZOO_CFG.replace("[yolo]", "[yolo]\nnms_kind=diounms\nbeta_nms=2", 1) + lines, "a.cfg")
    assert architecture.diou_beta == beta
    assert parse_cfg(format_cfg(architecture), "b.cfg") == architecture


@pytest.mark.parametrize(
    "text",
    [
        ZOO_CFG,
        NEW_COORDS,
        ZOO_CFG.replace("letter_box=1", "flip=0"),
        ZOO_CFG.replace("padding=1", "padding=2").replace("[dropout]\nprobability=.15", "[maxpool]\nsize=3\npadding=0"),
    ],
    ids=range(4),
)
def test_written_text_reads_back_the_same(text):
    architecture = parse_cfg(text, "a.cfg")
    assert parse_cfg(format_cfg(architecture), "b.cfg") == architecture


@pytest.mark.parametrize(
    ("name", "classes", "strides"), [("yolov3-voc", 20, (32, 16, 8)), ("yolov4-tiny", 80, (32, 16))]
)
def test_published_cfg_files(darknet, name, classes, strides):
    architecture = read_cfg(darknet / "cfg" / f"{name}.cfg")
    assert (architecture.num_classes, architecture.spec.strides) == (classes, strides)
    assert parse_cfg(format_cfg(architecture), "b.cfg") == architecture


def test_a_classifier_is_refused(darknet):
    assert "[softmax] is not supported" in refusal(read_cfg, darknet / "cfg/darknet53.cfg")
