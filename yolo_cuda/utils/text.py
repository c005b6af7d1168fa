"""Keeps the user's text as text."""

import unicodedata

_JOINERS = "\u200c\u200d"  # Persian, Indic scripts and emoji are spelt with them


def plain(text: object) -> str:
    """Spells out control characters, so that a file or class name cannot steer the terminal or start a new line."""
    return "".join(char if _is_harmless(char) else repr(char)[1:-1] for char in str(text))


def _is_harmless(char: str) -> bool:
    return char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
