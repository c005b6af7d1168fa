from yolo_cuda.utils.text import plain


def test_spaces_and_joiners_stay_and_controls_are_spelt_out():
    name = "10.00\u202fAM\u3000\xa0\u200c\u200d.png"
    assert plain(name) == name
    assert plain("a\n\x1b\u202e\u2028\udce9") == r"a\n\x1b\u202e\u2028\udce9"
