"""Decodes what Pillow has opened to RGB uint8, without losing the range of a 16-bit file."""

import io
import re
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import IO, Any

import numpy as np
from PIL import ExifTags, Image, ImageFile

from yolo_cuda.utils.errors import InputError

JPEG_FORMATS = ("JPEG", "MPO")
BROKEN_EXIF = (SyntaxError, struct.error, ValueError)  # what Pillow raises for it

_END_OF_JPEG = b"\xff\xd9"
# Arbitrary coefficients, also after each of the eight restart markers that a decoder may be waiting for.
_JPEG_FILLER = b"".join(b"\x5a\xc3\x96" * 8 + bytes([0xFF, marker]) for marker in [*range(0xD0, 0xD8)] * 2)
# For each EXIF orientation: Pillow's name, the steps along the stored rows and columns, and whether the two then swap.
_TURNS = {
    2: (Image.Transpose.FLIP_LEFT_RIGHT, 1, -1, False),
    3: (Image.Transpose.ROTATE_180, -1, -1, False),
    4: (Image.Transpose.FLIP_TOP_BOTTOM, -1, 1, False),
    5: (Image.Transpose.TRANSPOSE, 1, 1, True),
    6: (Image.Transpose.ROTATE_270, -1, 1, True),
    7: (Image.Transpose.TRANSVERSE, -1, -1, True),
    8: (Image.Transpose.ROTATE_90, 1, -1, True),
}
_MAX_SENSOR_BITS = 14
_WHITE_IS_ZERO, _SEPARATE_PLANES = 0, 2  # values of TIFF's PhotometricInterpretation and PlanarConfiguration


def orientation_of(image: Image.Image) -> int:
    """The EXIF orientation, from 1 to 8. Tags that cannot be parsed say nothing, as in a viewer."""
    with suppress(*BROKEN_EXIF):
        if (orientation := image.getexif().get(ExifTags.Base.Orientation)) in _TURNS:
            return int(orientation)
    return 1


def pil_to_rgb(image: Image.Image) -> np.ndarray:
    """Turns an image upright, drops alpha, and brings 16-bit grey down to 8 bits."""
    image.load()
    orientation = orientation_of(image)  # only now: loading turns a TIFF, and removes its tag
    if image.mode == "F" or image.mode.startswith("I"):  # Pillow's own conversion would clip these at 255
        image = Image.fromarray(_narrow_grey(image))
    if image.mode == "P":
        image = image.convert("RGBA")  # straight to RGB, a palette with transparency raises a warning
    if orientation != 1:
        image = image.transpose(_TURNS[orientation][0])
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def decode_pixels(image: ImageFile.ImageFile, file: IO[bytes]) -> np.ndarray:
    """The upright `[H, W, 3]` pixels of an image that has been opened from `file` and not yet loaded."""
    if image.format in JPEG_FORMATS:
        try:
            return _decode_jpeg(image)
        except OSError:
            if (whole := _decode_jpeg_without_end(file, image.size)) is None:
                raise
            return whole
    if raw_mode := _wide_raw_mode(image):
        return _decode_wide_colour(image, file, raw_mode)
    return pil_to_rgb(image)


def has_eight_bits(image: ImageFile.ImageFile) -> bool:
    """Whether an image that has not been loaded stores no more than eight bits for each channel."""
    return not (image.mode.startswith(("I", "F")) or _wide_raw_mode(image))


def _to_eight_bits(values: np.ndarray) -> np.ndarray:
    """Keeps the eight highest bits in use. Sensors of 10 to 14 bits leave the top of a 16-bit file empty."""
    bits = int(values.max()).bit_length()
    return (values >> (8 if bits > _MAX_SENSOR_BITS else max(0, bits - 8))).astype(np.uint8)


def _narrow_grey(image: Image.Image) -> np.ndarray:
    grey = np.asarray(image)
    if image.mode == "F" or grey.min() < 0 or grey.max() > 65535:
        raise InputError("the pixels are 32-bit values with no fixed range; save the photo with 8 or 16 bits")
    is_negative = _tiff_tag(image, ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO
    return ~_to_eight_bits(grey) if is_negative else _to_eight_bits(grey)  # Pillow inverts only up to 8 bits


def _tiff_tag(image: Image.Image, tag: int) -> Any:
    return getattr(image, "tag_v2", {}).get(tag)


def _decode_jpeg(image: ImageFile.ImageFile) -> np.ndarray:
    """Decodes into NumPy's memory. Pillow's own export copies twice, and holds the interpreter lock meanwhile."""
    if image.mode != "RGB":
        return pil_to_rgb(image)
    padded = np.empty(image.size[::-1], np.uint32)
    image.im = Image.frombuffer("RGBX", image.size, padded, "raw", "RGBX", 0, 1).im
    image.load()
    _, row_step, column_step, swaps = _TURNS.get(orientation_of(image), (None, 1, 1, False))
    padded = padded[::row_step, ::column_step]
    return _drop_padding(padded.T if swaps else padded)


def _drop_padding(padded: np.ndarray) -> np.ndarray:
    """From four bytes a pixel to three. Each pixel is stored whole, and the next one overwrites its fourth byte."""
    packed = np.empty(3 * padded.size + 1, np.uint8)
    np.ndarray(padded.size, np.uint32, packed, strides=3)[:] = padded.ravel()
    return packed[:-1].reshape(*padded.shape, 3)


def _decode_jpeg_without_end(file: IO[bytes], size: tuple[int, int]) -> np.ndarray | None:
    """The pixels if only the end marker is missing, which shows in that nothing put before a new one changes them."""
    file.seek(0)
    content = file.read().removesuffix(b"\xff")

    def reading(filler: bytes, size: tuple[int, int] | None = None) -> np.ndarray:
        with Image.open(io.BytesIO(content + filler + _END_OF_JPEG), formats=["JPEG"]) as image:
            image.draft(None, size)
            return _decode_jpeg(image)

    return reading(b"", size) if np.array_equal(reading(b""), reading(_JPEG_FILLER)) else None


def _wide_raw_mode(image: ImageFile.ImageFile) -> str | None:
    """How a file with several channels of 16 bits stores its pixels, such as `RGB;16B`."""
    if image.mode not in ("RGB", "RGBA") or not image.tile:
        return None
    codec, _, _, arguments = image.tile[0]
    if codec == "ppm" and arguments == ("RGB", 65535):
        return "RGB;16B"
    raw_mode = str(arguments[0] if isinstance(arguments, tuple) else arguments)
    if raw_mode == "R" and _tiff_tag(image, ExifTags.Base.BitsPerSample)[0] == 16:  # a plane, as older Pillow names it
        return "R;16L" if image.tag_v2.prefix == b"II" else "R;16B"  # type: ignore[attr-defined]
    return raw_mode if re.fullmatch(r"(R|RGB[AaX]?|LA);16[BLN]", raw_mode) else None


def _decode_wide_colour(image: ImageFile.ImageFile, file: IO[bytes], raw_mode: str) -> np.ndarray:
    """Pillow keeps only the high byte of each value. Told the other byte order, it gives the low one."""
    if raw_mode == "LA;16B":  # there is no other order for this one, but its four bytes fit into RGBA
        pairs = _decode_as(image, lambda _: "RGBA")[..., :2]
        return _to_eight_bits(pairs.view(">u2")).repeat(3, axis=2)
    is_planar = _tiff_tag(image, ExifTags.Base.PlanarConfiguration) == _SEPARATE_PLANES
    has_fixed_order = is_planar and image.tile[0].codec_name == "libtiff"
    order = raw_mode[-1]
    high = _decode_as(image, lambda bands: f"{bands};16{order}")
    if high.max() >> (_MAX_SENSOR_BITS - 8):
        return high
    if has_fixed_order:
        raise InputError("10 to 14 bits in compressed, separate planes are not read; save the TIFF interleaved")
    with Image.open(file, formats=[str(image.format)]) as again:
        again.seek(image.tell())
        low = _decode_as(again, lambda bands: f"{bands};16{'L' if order == 'B' else 'B'}")
    return _to_eight_bits(high.astype(np.uint16) << 8 | low)


def _decode_as(image: ImageFile.ImageFile, raw_mode_for: Callable[[str], str]) -> np.ndarray:
    """`raw_mode_for` gets the bands of each tile, such as `RGB`, or `G` for one plane."""
    for index, tile in enumerate(image.tile):
        stored, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
        raw_mode = raw_mode_for(str(stored).partition(";")[0].upper())  # `a` would divide each byte by the alpha
        if tile.codec_name == "ppm":
            image.tile[index] = tile._replace(codec_name="raw", args=raw_mode)
        else:
            image.tile[index] = tile._replace(args=(raw_mode, *rest) if rest else raw_mode)
    return pil_to_rgb(image)
