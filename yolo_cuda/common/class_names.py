"""Lists of class names: reading one from a file, and which classes of one list are those of another."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from itertools import pairwise

from yolo_cuda.utils.files import PathLike, read_text

MAX_NAMES_BYTES = 1 << 20

# Darknet's coco.names against COCO. Its other two spellings, pottedplant and diningtable, only lack a space.
_SYNONYMS = {"motorbike": "motorcycle", "aeroplane": "airplane", "sofa": "couch", "tvmonitor": "tv"}
# Only between words: "A-" is not "A", and "1-5" is not "15".
_SEPARATORS = re.compile(r"(?<=[^\W\d_])[\s_./-]+(?=[^\W_])|(?<=\d)[\s_./-]+(?=[^\W\d_])")


def read_names(path: PathLike, skip_spacing: bool = False) -> list[str]:
    """Reads one name from each line. Darknet numbers classes by line, so a blank one is a class with only a number.

    Args:
        path: The file.
        skip_spacing: Skips blank lines that may be mere layout: at the top, or between all names. Only the caller can
            tell whether they are, from the number of classes or from the labels in use.
    """
    lines = [line.strip() for line in read_text(path, MAX_NAMES_BYTES).split("\n")]
    filled = [label for label, line in enumerate(lines) if line]
    if not filled or (skip_spacing and len({after - before for before, after in pairwise(filled)}) <= 1):
        return [lines[label] for label in filled]
    return [line or str(label) for label, line in enumerate(lines[: filled[-1] + 1])]


def name_key(name: str) -> str:
    """What the spellings of one class have in common."""
    key = _SEPARATORS.sub("", unicodedata.normalize("NFKC", name).strip().casefold())
    return _SYNONYMS.get(key, key)


def has_names(names: Sequence[str]) -> bool:
    """Classes without names are called "0", "1" and so on."""
    return any(name != str(label) for label, name in enumerate(names))


def goes_by_number(names: Sequence[str], others: Sequence[str]) -> bool:
    """Whether one side has no names, while the other has more than numbers for names."""
    return not (has_names(names) and has_names(others)) and not all(map(str.isdecimal, [*names, *others]))


def match_classes(names: Sequence[str], others: Sequence[str], used: Collection[int] = ()) -> list[int]:
    """Finds each class of one list in another.

    Classes go by name: spelt the same, or else the same but for case, separators and Darknet's spellings of COCO's
    names, if only one class is. They go by number only where one side has no names.

    Args:
        names: The classes to find.
        others: The classes to find them among.
        used: Labels of `others` to prefer where it repeats a name. Else the last is taken, since the first is
            Roboflow's unused top category.

    Returns:
        For each of `names`, its label among `others`, or -1.
    """
    if list(names) == list(others) or goes_by_number(names, others):
        return [label if label < len(others) else -1 for label in range(len(names))]
    labels = {name: label for label, name in enumerate(others)} | {others[label]: label for label in used}
    spellings: dict[str, list[int]] = {}
    for name in labels.keys() - set(names):
        spellings.setdefault(name_key(name), []).append(labels[name])
    respelt = {key: found[0] for key, found in spellings.items() if len(found) == 1}
    return [labels[name] if name in labels else respelt.get(name_key(name), -1) for name in names]
