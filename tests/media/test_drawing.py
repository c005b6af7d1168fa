import io

import numpy as np
import pytest
from matplotlib.figure import Figure

from yolo_cuda.media import fonts
from yolo_cuda.media.drawing import draw_boxes
from yolo_cuda.media.fonts import class_caption, plot_fonts

NO_FONT_HAS_IT = "\U00013080\U00016a40\U0001b170"  # Egyptian, Mro and Nushu


def drawn(name, label=0):
    return draw_boxes(np.zeros((80, 200, 3), np.uint8), [[5, 30, 100, 70]], [label], [name] * (label + 1))


def test_drawing_takes_any_name_and_leaves_the_original():
    photo = np.zeros((64, 96, 3), np.uint8)
    drawn = draw_boxes(photo, [[10, 30, 50, 60]], [0], ["犬\0\ud800\n"], [0.5])
    assert (drawn[60, 30].any(), drawn[45, 30].any(), photo.any()) == (True, False, False)
    assert not draw_boxes(photo, [], [], []).any()


def test_a_caption_does_not_cover_a_better_one():
    photo, box = np.zeros((96, 96, 3), np.uint8), [10, 30, 80, 90]
    alone, both = (draw_boxes(photo, [box] * count, range(count), ["a", "b"]) for count in (1, 2))
    assert np.array_equal(alone[:30], both[:30])
    assert not np.array_equal(alone[30:], both[30:])


def test_a_box_around_the_whole_photo_shows_on_every_side():
    picture = draw_boxes(np.zeros((64, 96, 3), np.uint8), [[0, 0, 96, 64]], [0], [], colours=[(1, 2, 3)], captions=[""])
    assert (picture[[0, -1]] == (1, 2, 3)).all()
    assert (picture[:, [0, -1]] == (1, 2, 3)).all()
    assert not picture[1:-1, 1:-1].any()


@pytest.mark.parametrize(
    "names", [("γάτα", "λύκο"), ("кот", "пёс"), ("כלב", "סוס"), ("犬猫", "牛馬"), ("고양이", "강아지")]
)
def test_other_scripts_are_legible_in_pictures_and_plots(names):
    if class_caption(names[0], 0) == "0":
        assert names[0] in ("犬猫", "고양이")
        pytest.skip("the system has no CJK font")
    assert not np.array_equal(*map(drawn, names))
    figure = Figure(figsize=(1, 1))
    figure.text(0, 0, names[0], fontfamily=plot_fonts(names))
    with np.testing.assert_no_warnings():
        figure.savefig(io.BytesIO())


def test_the_number_stands_in_for_a_name_without_a_font(monkeypatch):
    bundled = fonts._font_files()[:1]
    monkeypatch.setattr(fonts, "_font_files", lambda: bundled)
    assert np.array_equal(drawn(NO_FONT_HAS_IT, 7), drawn("7", 7))
    assert (class_caption("\0 ", 3), class_caption("café\tau lait", 3)) == ("3", "café au lait")


@pytest.mark.parametrize(("has_raqm", "caption"), [(True, "כלב"), (False, "7")])
def test_a_name_is_never_drawn_backwards(monkeypatch, has_raqm, caption):
    monkeypatch.setattr("PIL.features.check", lambda feature: has_raqm)
    assert class_caption("כלב", 7) == caption
