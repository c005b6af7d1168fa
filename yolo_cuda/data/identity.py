"""How a photo is known again after it has been moved, renamed, converted or copied."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

ID_BITS = 63

# Roboflow calls each augmented copy of cat.jpg `cat_jpg.rf.<random>.jpg`.
_ROBOFLOW_COPY = re.compile(r"(.+?)\.rf\.[0-9A-Za-z]{8}")


def content_id(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) >> (64 - ID_BITS)


def origin_id(photo: Path) -> int | None:
    """What Roboflow's copies of one photo share, or None for any other photo."""
    match = _ROBOFLOW_COPY.match(photo.name)
    return content_id(b"origin/" + _encoded(match[1])) if match else None


def twin_groups(photos: Iterable[tuple[Path, int]]) -> list[int]:
    """For each photo and its content id, a key that it shares with its twins: identical files, Roboflow's copies."""
    parents: dict[int, int] = {}

    def root(key: int) -> int:
        while (parent := parents.get(key, key)) != key:
            parents[key] = parents.get(parent, parent)
            key = parent
        return key

    contents = []
    for photo, content in photos:
        contents.append(content)
        if (origin := origin_id(photo)) is not None:
            parents[root(content)] = root(origin)
    return list(map(root, contents))


def normalized(name: str) -> str:
    """macOS and other systems spell the same accented name with different code points."""
    return unicodedata.normalize("NFC", name)


def name_bytes(photo: Path) -> bytes:
    return _encoded(photo.name)


def _encoded(name: str) -> bytes:
    return normalized(name).encode(errors="backslashreplace")
