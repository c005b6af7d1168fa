import numpy as np
import pytest

from yolo_cuda.media.resizing import Letterbox, letterbox, resize


@pytest.mark.parametrize("size", [(13, 31), (64, 40), (200, 333)])
def test_resizing_is_within_one_level_of_opencv(photo, size):
    cv2 = pytest.importorskip("cv2")
    assert np.abs(resize(photo, size).astype(int) - cv2.resize(photo, size[::-1])).max() <= 1


@pytest.mark.filterwarnings("error")
def test_any_layout_in_memory_gives_the_same_pixels(photo):
    read_only = np.frombuffer(photo.tobytes(), np.uint8).reshape(photo.shape)
    flipped = [np.flip(np.flip(photo, axis).copy(), axis) for axis in range(3)]
    for form in (read_only, np.asfortranarray(photo), *flipped):
        assert np.array_equal(resize(form, (20, 30)), resize(photo, (20, 30)))


def test_enlarging_rounds_only_once():
    corner = np.array([[[2], [0]], [[0], [0]]], np.uint8)
    assert resize(corner, (4, 4))[1, 1] == 1  # 2 * 3/4 * 3/4, which rounding after each axis would make 2


def test_antialiasing_averages_over_all_pixels():
    stripes = np.zeros((64, 64, 3), np.uint8)
    stripes[:, ::8] = 240
    assert resize(stripes, (8, 8)).max() == 0
    assert (resize(stripes, (8, 8), antialias=True)[:, 1:-1] == 30).all()


@pytest.mark.parametrize(
    ("photo_size", "options", "input_size", "placed"),
    [
        ((1080, 1920), {"stride": 32}, (256, 416), [0, 11, 416, 245]),
        ((1920, 1080), {"stride": 32}, (416, 256), [11, 0, 245, 416]),
        ((100, 100), {"stride": 32}, (416, 416), [0, 0, 416, 416]),
        ((1080, 1920), {"stretch": True}, (416, 416), [0, 0, 416, 416]),
        ((1080, 1920), {"stretch": True, "stride": 32}, (416, 416), [0, 0, 416, 416]),
    ],
)
def test_stretching_and_padding_to_the_stride(photo_size, options, input_size, placed):
    image, place = letterbox(np.zeros((*photo_size, 3), np.uint8), (416, 416), **options)
    rows, columns = np.nonzero(image[..., 0] == 0)
    assert image.shape[:2] == place.input_size == input_size
    assert [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] == placed
    np.testing.assert_allclose(place.to_photo(np.array([placed])), [[0, 0, *photo_size[::-1]]], atol=1e-3)


def test_letterboxing_centres_on_grey_and_boxes_follow():
    image, place = letterbox(np.full((100, 400, 3), 7, np.uint8), (64, 96))
    assert image[:, 0, 0].tolist() == [128] * 20 + [7] * 24 + [128] * 20
    box = np.array([[100.0, 25, 400, 100]])
    np.testing.assert_allclose(place.to_input(box), [[24, 26, 96, 44]], atol=1e-4)
    np.testing.assert_allclose(place.to_photo(place.to_input(box)), box, atol=1e-4)
    assert place.to_photo(np.array([[-5.0, 0, 99, 64]])).tolist() == [[0, 0, 400, 100]]


def test_a_sliver_keeps_one_pixel():
    assert Letterbox.fit((1, 5000), (64, 64))[2:4] == (1, 64)
