import struct
import sys
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from tests.media.support import HEIC, files_limited_to
from tests.models.support import refusal
from yolo_cuda.media.photos import MARKABLE_SUFFIXES, is_drawing, photo_info, photo_size, read_photo, write_photo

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
    cv2 = pytest.importorskip("cv2")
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


@pytest.mark.parametrize("orientation", STORED_AS)
def test_a_jpeg_gives_what_pillow_alone_does(tmp_path, photo, orientation):
    save_turned(tmp_path / "a.jpg", photo[:61, :95], orientation)
    with Image.open(tmp_path / "a.jpg") as image:
        expected = np.asarray(ImageOps.exif_transpose(image))
    pixels = read_photo(tmp_path / "a.jpg")
    assert np.array_equal(pixels, expected)
    assert pixels.flags.writeable
    assert pixels.flags.c_contiguous
    assert photo_info(tmp_path / "a.jpg", decode=True) == (61, 95, orientation, False)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".ppm"])
@pytest.mark.parametrize("bits", [8, 10, 11, 12, 14, 16])
def test_fewer_bits_in_a_16_bit_file_keep_their_brightness(tmp_path, photo, bits, suffix):
    cv2 = pytest.importorskip("cv2")
    wide = (photo.astype(np.uint16) << (bits - 8)) + (1 << (bits - 8)) // 3
    cv2.imwrite(str(tmp_path / f"colour{suffix}"), wide[..., ::-1])
    assert np.array_equal(read_photo(tmp_path / f"colour{suffix}"), photo)
    Image.fromarray(wide[..., 0]).save(tmp_path / f"grey{suffix}")
    assert np.array_equal(read_photo(tmp_path / f"grey{suffix}"), photo[..., [0, 0, 0]])


@pytest.mark.parametrize("mode", ["RGB", "L"])
@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"restart_marker_blocks": 3}], ids=str)
def test_a_jpeg_may_lack_its_end_marker_but_no_pixels(tmp_path, photo, options, mode):
    path = tmp_path / "a.jpg"
    Image.fromarray(photo).convert(mode).save(path, **options)
    content, whole, half = path.read_bytes(), read_photo(path), read_photo(path, at_least=(32, 48))
    for missing in (1, 2):
        path.write_bytes(content[:-missing])
        assert np.array_equal(read_photo(path), whole)
        assert np.array_equal(read_photo(path, at_least=(32, 48)), half)
    for length in (len(content) - 12, len(content) // 2, max(content.rfind(b"\xff\xd3"), 1000)):
        path.write_bytes(content[:length])
        assert "damaged photo" in refusal(read_photo, path)
        assert "damaged photo" in refusal(photo_info, path, decode=True)


def test_heic_comes_out_upright():
    pytest.importorskip("pi_heif")
    corners = read_photo(HEIC)[[8, 8, 56, 56], [8, 88, 8, 88]]
    np.testing.assert_allclose(corners, [[255, 0, 0], [0, 255, 0], [0, 0, 255], [0, 0, 0]], atol=4)
    assert photo_info(HEIC, decode=True)[:2] == (64, 96)


def test_heic_without_its_library_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    assert "pip install pi-heif" in refusal(read_photo, HEIC)


@pytest.mark.parametrize("suffix", sorted(MARKABLE_SUFFIXES))
@pytest.mark.parametrize("marked", [False, True])
def test_a_drawing_is_marked(tmp_path, photo, suffix, marked):
    write_photo(tmp_path / f"a{suffix}", photo[:16, :16], marked)
    assert photo_info(tmp_path / f"a{suffix}", decode=True) == (16, 16, 1, marked)
    assert is_drawing(tmp_path / f"a{suffix}") == marked


def test_a_photo_that_does_not_fit_on_the_disk_is_an_error(tmp_path, photo):
    with files_limited_to(1000), pytest.raises(OSError, match="too large"):
        write_photo(tmp_path / "a.jpg", photo)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".webp"])
@pytest.mark.parametrize("tags", [b"garbled by an editor", b"II*\0"])
def test_broken_tags_do_not_cost_the_photo(tmp_path, photo, suffix, tags):
    clean, broken = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    Image.fromarray(photo).save(clean)
    Image.fromarray(photo).save(broken, exif=b"Exif\0\0" + tags, dpi=(72, 72))
    assert np.array_equal(read_photo(broken), read_photo(clean))
    assert (photo_info(broken), is_drawing(broken)) == ((64, 96, 1, False), False)


def test_a_dim_photo_of_16_bits_is_not_brightened(tmp_path, photo):
    Image.fromarray((photo[..., 0] // 2).astype(np.uint16) * 257).save(tmp_path / "a.png")
    assert np.array_equal(read_photo(tmp_path / "a.png")[..., 0], photo[..., 0] // 2)


def write_wide_tiff(path, strips, order="<", compress=False, **tags):
    """A 64 x 96 TIFF of 16 bits, with a strip for each array. Pillow itself writes none in colour."""
    chunks = [(zlib.compress if compress else bytes)(strip.astype(f"{order}u2").tobytes()) for strip in strips]
    bands, sizes = sum(strip.size for strip in strips) // (64 * 96), tuple(map(len, chunks))
    directory = TiffImagePlugin.ImageFileDirectory_v2(prefix=b"II" if order == "<" else b"MM")
    tags |= {"ImageLength": 64, "ImageWidth": 96, "BitsPerSample": (16,) * bands, "SamplesPerPixel": bands}
    tags |= {"Compression": 8 if compress else 1, "StripByteCounts": sizes}
    directory.update({ExifTags.Base[name]: value for name, value in tags.items()})
    directory[ExifTags.Base.StripOffsets] = tuple(sum(sizes[:index]) for index in range(len(sizes)))
    with path.open("wb") as file:
        directory.save(file)
        file.write(b"".join(chunks))
    return path


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("bits", [12, 16])
def test_the_layouts_of_scientific_tiffs(tmp_path, photo, order, bits):
    path, wide = tmp_path / "a.tif", photo.astype(np.uint16) << (bits - 8)
    planes = (np.moveaxis(wide, 2, 0), order)
    write_wide_tiff(path, *planes, PhotometricInterpretation=2, PlanarConfiguration=2)
    assert np.array_equal(read_photo(path), photo)
    write_wide_tiff(path, *planes, compress=True, PhotometricInterpretation=2, PlanarConfiguration=2)
    if bits == 16:
        assert np.array_equal(read_photo(path), photo)
    else:
        assert "save the TIFF interleaved" in refusal(read_photo, path)
    opaque = np.dstack([wide, np.full((64, 96), 65535)])
    write_wide_tiff(path, [opaque], order, PhotometricInterpretation=2, ExtraSamples=1)
    assert np.array_equal(read_photo(path), photo)
    write_wide_tiff(path, [wide[..., 0]], PhotometricInterpretation=0)
    assert np.array_equal(read_photo(path)[..., 0], 255 - photo[..., 0])
