"""Names the files that look like labels, though no reader has taken them."""

import re
from collections.abc import Iterator
from pathlib import Path

from yolo_cuda.data.formats.folders import suffix_of
from yolo_cuda.data.formats.labelme import is_labelme
from yolo_cuda.data.formats.names import is_names_file
from yolo_cuda.data.formats.parsing import first_line, head
from yolo_cuda.data.formats.tree import Tree, by_folder
from yolo_cuda.data.formats.voc import top_tag
from yolo_cuda.data.formats.yolo import is_row
from yolo_cuda.data.records import Problem, listed, warning
from yolo_cuda.media.photos import PHOTO_SUFFIXES
from yolo_cuda.utils.walk import walk

_LABEL_SUFFIXES = (".txt", ".xml", ".json", ".csv")
_OTHER_FORMATS = re.compile(rb'"(annotations|regions|objects)"\s*:|\b(xmin|bbox)\b', re.I)


def note_leftovers(tree: Tree) -> Iterator[Problem]:
    files = tree.search.claims.unaccounted(tree.files(*_LABEL_SUFFIXES))
    files = [file for file in files if not (is_names_file(file.name) or file.name.upper().startswith("README"))]
    for folder, group in by_folder(files).items():
        unknown = []
        for file in group:
            if _is_known_format(file, tree):
                yield warning(f"{file}: there is no photo for it")
            elif tree.has_photo_for(file) or (file.suffix.lower() != ".txt" and _OTHER_FORMATS.search(head(file))):
                unknown.append(file.name)
        if unknown:
            yield warning(f"{folder}: not labels in a known format, so not used: {listed(unknown)}")
    for folder in tree.results:
        if _holds_labels(folder):
            cause = "taken for a folder of results, so its labelled photos are not used"
            yield warning(f"{folder}: {cause}; to use them, give their folder as a further path")


def _is_known_format(file: Path, tree: Tree) -> bool:
    match file.suffix.lower():
        case ".txt":
            line = first_line(file)
            return is_row(line) or (not line and "labels" in map(str.lower, file.relative_to(tree.root).parts))
        case ".xml":
            return top_tag(file) == "annotation"
        case ".json":
            return is_labelme(file)
    return False


def _holds_labels(folder: Path) -> bool:
    """A run's own lists of photos, and the labels of a video's frames, have no photos with them."""
    stems: dict[bool, set[str]] = {True: set(), False: set()}
    for subfolder, names in walk(folder, on_error=lambda _: None).items():
        for name in names:
            if (suffix := suffix_of(name)) in (*PHOTO_SUFFIXES, *_LABEL_SUFFIXES):
                stems[suffix in PHOTO_SUFFIXES].add(name.rpartition(".")[0])
                if suffix in (".json", ".xml") and re.search(rb'"categories"|<annotation', head(subfolder / name)):
                    return True
    return not stems[True].isdisjoint(stems[False] - {"train", "val"})
