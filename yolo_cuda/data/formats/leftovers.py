"""Names the files that look like labels, though no reader has taken them."""

import re
from collections.abc import Iterator
from pathlib import Path

from yolo_cuda.data.formats.labelme import is_labelme
from yolo_cuda.data.formats.names import is_names_or_readme
from yolo_cuda.data.formats.parsing import first_line, head
from yolo_cuda.data.formats.tree import LABEL_SUFFIXES, Search, Tree, by_folder
from yolo_cuda.data.formats.voc import top_tag
from yolo_cuda.data.formats.yolo import FORMAT, is_row
from yolo_cuda.data.records import Problem, listed, warning
from yolo_cuda.media.photos import PHOTO_SUFFIXES
from yolo_cuda.utils.walk import walk_files

_BOX_WORDS = re.compile(rb'"(annotations|regions|objects|file_name)"\s*:|\b(xmin|bbox|xtl)\b', re.I)
_BOX_IN_LIST = re.compile(rb"\s([-.\d]{1,20},){4}\d")


def note_leftovers(tree: Tree) -> Iterator[Problem]:
    files = [file for file in tree.files(*LABEL_SUFFIXES) if not is_names_or_readme(file.name)]
    for folder, group in by_folder(tree.search.claims.unaccounted(files)).items():
        unknown = []
        for file in group:
            if _is_known_format(file, tree):
                namesake = ", only one of its name whose labels are looked for elsewhere" * tree.has_photo_for(file)
                yield warning(f"{file}: there is no photo for it{namesake}")
            elif tree.has_photo_for(file) or _is_other_format(file):
                unknown.append(file.name)
        if unknown:
            yield warning(f"{folder}: not labels in a known format, so not used: {listed(unknown)}")
    for folder in tree.results:
        if _holds_labels(folder, tree):
            cause = "taken for a folder of results, so its labelled photos are not used"
            yield warning(f"{folder}: {cause}; to use them, give their folder as a further path")


def note_orphans(search: Search, searched: set[Path]) -> Iterator[Problem]:
    """For YOLO labels outside the searched folders, where a `data.yaml` or an `images` folder may lead."""
    records = (record for source in search.claims.sources if source.format == FORMAT for record in source.all_listed())
    pairs = {record.source.parent: record.photo.parent for record in records if not record.is_background}
    for labels, photos in pairs.items():
        files = [] if labels in searched else list(labels.glob("[!.]*.txt"))
        for file in sorted(search.claims.unaccounted(files)):
            if not search.folders.find(photos, file.stem, PHOTO_SUFFIXES) and is_row(first_line(file)):
                yield warning(f"{file}: there is no photo for it")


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


def _is_other_format(file: Path) -> bool:
    return bool((_BOX_IN_LIST if file.suffix.lower() == ".txt" else _BOX_WORDS).search(head(file)))


def _holds_labels(folder: Path, tree: Tree) -> bool:
    files = (file for file in walk_files(folder, on_error=lambda _: None) if file.suffix.lower() in LABEL_SUFFIXES)
    return any(_is_known_format(file, tree) or _is_other_format(file) for file in files)
