import struct
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from tests.models.support import refusal
from yolo_cuda.media.images import Letterbox, draw_boxes, letterbox, photo_size, read_photo, write_photo

STORED_AS = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, 3),
}


def save_turned(path, photo, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(STORED_AS[orientation](photo)).save(path, exif=exif, lossless=True)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", STORED_AS)
def test_photos_come_out_upright(tmp_path, photo, orientation, suffix):
    save_turned(tmp_path / f"a{suffix}", photo, orientation)
    assert np.array_equal(read_photo(tmp_path / f"a{suffix}"), photo)
    assert photo_size(tmp_path / f"a{suffix}") == (64, 96)


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_can_be_decoded_smaller(tmp_path, photo, orientation):
    save_turned(tmp_path / "a.jpg", photo, orientation)
    assert photo_size(tmp_path / "a.jpg") == (64, 96)
    assert read_photo(tmp_path / "a.jpg", at_least=(16, 24)).shape == (16, 24, 3)
    assert read_photo(tmp_path / "a.jpg", at_least=(17, 24)).shape == (32, 48, 3)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_grey_alpha_and_16_bits_read_like_plain_rgb(tmp_path, photo, suffix):
    grey, bgr, path = photo[..., 0], photo[..., ::-1], tmp_path / f"a{suffix}"
    forms = [
        (grey, np.dstack([grey] * 3)),
        (grey.astype(np.uint16) * 257, np.dstack([grey] * 3)),
        (bgr.astype(np.uint16) * 257, photo),
        (np.dstack([bgr, np.full_like(grey, 255)]), photo),
    ]
    for stored, expected in forms:
        cv2.imwrite(str(path), stored)
        assert np.array_equal(read_photo(path), expected)


def test_broken_photos_are_named(tmp_path, photo):
    path = tmp_path / "a.jpg"
    assert refusal(read_photo, path) == f"{path}: no such file"
    write_photo(path, photo)
    path.write_bytes(path.read_bytes()[:2000])
    assert refusal(read_photo, path).startswith(f"{path}: damaged photo")
    path.write_bytes(b"")
    assert refusal(read_photo, path).startswith(f"{path}: not a photo")
    Image.new("F", (4, 4)).save(path, "TIFF")
    assert "no fixed range" in refusal(read_photo, path)


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("side", [13_000, 1_000_000])
def test_a_huge_photo_is_refused_from_its_header(tmp_path, photo, side):
    write_photo(tmp_path / "a.png", photo)
    content = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">2I", side, side) + content[24:29]
    (tmp_path / "a.png").write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    assert "above the limit of 160,000,000 pixels" in refusal(read_photo, tmp_path / "a.png")


def test_letterboxing_centres_on_grey_and_boxes_follow():
    image, place = letterbox(np.full((100, 400, 3), 7, np.uint8), (64, 96))
    assert image[:, 0, 0].tolist() == [128] * 20 + [7] * 24 + [128] * 20
    box = np.array([[100.0, 25, 400, 100]])
    np.testing.assert_allclose(place.to_input(box), [[24, 26, 96, 44]], atol=1e-4)
    np.testing.assert_allclose(place.to_photo(place.to_input(box)), box, atol=1e-4)
    assert place.to_photo(np.array([[-5.0, 0, 99, 64]])).tolist() == [[0, 0, 400, 100]]


def test_a_sliver_keeps_one_pixel():
    assert Letterbox.fit((1, 5000), (64, 64))[2:4] == (1, 64)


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
