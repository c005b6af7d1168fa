"""Keeps the user's text as text."""


def plain(text: object) -> str:
    """Spells out control characters, so that a file or class name cannot steer the terminal or start a new line."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
