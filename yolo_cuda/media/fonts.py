"""Chooses fonts for class names in any script, for pictures and plots alike."""

import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from PIL import features

_MAX_CAPTION = 60
_DEFAULT_FAMILY = "DejaVu Sans"  # it comes with matplotlib


class Font(NamedTuple):
    """An installed font, and the code points that it can draw."""

    path: str
    family: str
    characters: frozenset[int]


def class_caption(name: str, label: int) -> str:
    """The text that stands for a class in a picture.

    Args:
        name: The class's name.
        label: Its number.

    Returns:
        The name without control characters if the system can draw it, and otherwise the number.
    """
    text = "".join(" " if char.isspace() else char for char in name if char.isprintable() or char.isspace())
    text = text.strip()[:_MAX_CAPTION]
    return text if text and (text.isascii() or _can_draw(text)) else str(label)


def _can_draw(text: str) -> bool:
    """Without Raqm, which needs the system's FriBiDi, Arabic and Hebrew would come out backwards."""
    is_right_to_left = any(unicodedata.bidirectional(char) in ("R", "AL") for char in text)
    return all(font for _, font in font_runs(text)) and (not is_right_to_left or bool(features.check("raqm")))


@lru_cache(maxsize=4096)
def font_runs(text: str) -> tuple[tuple[str, Font | None], ...]:
    """Cuts text into pieces that one font can draw: a single piece if possible. None stands for no font at all."""
    if font := _font_for(text):
        return ((text, font),)
    return tuple(("".join(run), font) for font, run in groupby(text, _font_for))


def plot_fonts(texts: Iterable[str]) -> list[str]:
    """The value of matplotlib's `fontfamily` that draws all the texts, as far as the system's fonts can."""
    from matplotlib.font_manager import fontManager

    fonts = dict.fromkeys(font for text in texts if not text.isascii() for _, font in font_runs(text) if font)
    known = {entry.fname for entry in fontManager.ttflist}
    for font in fonts:
        if font.path not in known:  # matplotlib does not notice fonts that were installed after its first run
            fontManager.addfont(font.path)
    return list(dict.fromkeys([_DEFAULT_FAMILY, *(font.family for font in fonts)]))


@lru_cache(maxsize=4096)
def _font_for(text: str) -> Font | None:
    needed = set(map(ord, text))
    return next((font for font in map(_read_font, _font_files()) if font and needed <= font.characters), None)


@cache
def _font_files() -> list[str]:
    """Matplotlib's own font, then the system's, with the plain sans-serif ones first."""
    from matplotlib import get_data_path
    from matplotlib.font_manager import findSystemFonts

    def rank(path: str) -> tuple[bool, bool, bool, str]:
        name = Path(path).stem.lower()
        is_styled = any(style in name for style in ("bold", "italic", "oblique", "light", "thin", "black", "mono"))
        return "unifont" in name, is_styled, "sans" not in name, name

    return [str(Path(get_data_path(), "fonts", "ttf", "DejaVuSans.ttf")), *sorted(findSystemFonts(), key=rank)]


@cache
def _read_font(path: str) -> Font | None:
    from matplotlib.ft2font import FT2Font

    with suppress(OSError, RuntimeError):  # a broken font must not stop a run
        face = FT2Font(path)
        is_placeholder = "lastresort" in face.family_name.lower().replace(" ", "")  # a box for every character
        if face.scalable and not is_placeholder:
            return Font(path, face.family_name, frozenset(face.get_charmap()))
    return None
