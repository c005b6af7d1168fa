"""Animations and files of several pages, which need no FFmpeg."""

import sys

import numpy as np
import pytest
from PIL import Image

from tests.media.support import greys, read_until_error
from yolo_cuda.media.frames import has_frames, read_frames


def save_all(path, frames, **options):
    first, *rest = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


@pytest.mark.parametrize("suffix", [".gif", ".png", ".webp"])
def test_an_animation_is_a_video_with_its_own_times(tmp_path, suffix):
    path = save_all(tmp_path / f"a{suffix}", greys(3), duration=[50, 0, 500], lossless=True)
    frames = list(read_frames(path))
    assert has_frames(path)
    assert [frame.image[0, 0, 0] for frame in frames] == [0, 10, 20]
    np.testing.assert_allclose([frame[1:] for frame in frames], [(0, 0, 0.05), (1, 0.05, 0.1), (2, 0.15, 0.5)])


@pytest.mark.parametrize(("name", "count"), [("a.gif", 1), ("a.mpo", 2)])
def test_a_still_is_a_photo_whatever_its_name(tmp_path, name, count):
    assert not has_frames(save_all(tmp_path / name, greys(count)).rename(tmp_path / "a.mp4"))


def test_every_page_of_a_tiff_is_read_but_not_its_thumbnail(tmp_path, photo):
    thumbnail = Image.fromarray(photo[:8, :8])
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(photo).save(tmp_path / "a.tif", save_all=True, append_images=[thumbnail])
    assert not has_frames(tmp_path / "a.tif")
    pages = [thumbnail, Image.fromarray(photo[:9, :, 0].astype(np.uint16) << 4)]
    Image.fromarray(photo).save(tmp_path / "a.tif", save_all=True, append_images=pages)
    first, second = read_frames(tmp_path / "a.tif")
    assert (first[1:], second[1:]) == ((0, None, None), (1, None, None))
    assert np.array_equal(first.image, photo)
    assert np.array_equal(second.image[..., 0], photo[:9, :, 0])


@pytest.mark.filterwarnings("ignore:::PIL")
@pytest.mark.parametrize("suffix", [".gif", ".png", ".tif"])
@pytest.mark.parametrize("good", [1, 2])
def test_a_cut_file_gives_its_good_pictures_first(tmp_path, photo, suffix, good):
    path = save_all(tmp_path / f"a{suffix}", [photo, photo[::-1], photo[:, ::-1]], compression="tiff_lzw")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * (2 * good + 1) // 6])
    frames, error = read_until_error(read_frames(path))
    assert (has_frames(path), len(frames), "damaged" in error) == (True, good, True)


def test_a_video_without_pyav_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    (tmp_path / "a.mp4").write_text("video")
    error = read_until_error(read_frames(tmp_path / "a.mp4"))[1]
    assert (error.startswith(str(tmp_path / "a.mp4")), "pip install av" in error) == (True, True)
