"""Finds the datasets under some paths, each in its own format."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

from yolo_cuda.data.formats.claims import Claims
from yolo_cuda.data.formats.coco import find_coco, open_coco
from yolo_cuda.data.formats.cvat import find_cvat, open_cvat
from yolo_cuda.data.formats.labelme import find_labelme
from yolo_cuda.data.formats.leftovers import note_leftovers, note_orphans
from yolo_cuda.data.formats.lists import find_lists, open_lists
from yolo_cuda.data.formats.names import name_classes, names_files_around
from yolo_cuda.data.formats.settings import SETTINGS_SUFFIXES, find_settings, leave_out_unlisted, open_settings
from yolo_cuda.data.formats.splits import UNSPLIT, is_role, split_of, splits_among
from yolo_cuda.data.formats.tree import Search, Tree
from yolo_cuda.data.formats.voc import find_voc
from yolo_cuda.data.formats.yolo import find_yolo
from yolo_cuda.data.formats.yolo_rows import READINGS
from yolo_cuda.data.records import Problem
from yolo_cuda.utils.errors import InputError

# A photo goes to the first that labels it. VOC is early because converters leave YOLO labels and lists in its folder.
_FINDERS = (find_settings, find_voc, find_coco, find_lists, find_yolo, find_cvat, find_labelme)
_KINDS = "YOLO txt labels, Pascal VOC XML, COCO JSON, CVAT XML, labelme JSON or a list file"


def find_sources(paths: Sequence[Path], yolo_rows: str | None, problems: list[Problem]) -> Claims:
    """The datasets in the order of their paths, and of their formats under each. No photo is in two of them."""
    if not paths:
        raise InputError("data must be at least one path")
    if yolo_rows not in (None, *READINGS):
        raise InputError(f"yolo_rows (--yolo-rows) must be {' or '.join(READINGS)}, got {yolo_rows!r}")
    search, trees = Search(yolo_rows, problems), []
    splits = splits_among(map(_telling_name, paths)) if len(set(paths)) > 1 else {}
    for path in dict.fromkeys(paths):
        if not path.exists():
            raise InputError(f"{path}: no such file or folder")
        search.default_split = splits.get(_telling_name(path), UNSPLIT)
        if path.name in ("", ".."):  # the folder's own name tells where its labels are
            path = path.resolve()
        search.claims.begin(path)
        if path.is_dir():
            trees.append(_search(Tree(path, search), _FINDERS))
        else:
            _open_file(path, search)
        problems += search.claims.end()
    search.claims.settle()
    problems += search.claims.warnings()
    problems += (problem for tree in trees for problem in note_leftovers(tree))
    problems += note_orphans(search, {folder for tree in trees for folder in tree.listings})
    return search.claims


def _search(tree: Tree, finders: Sequence[Callable[[Tree], None]]) -> Tree:
    claims = tree.search.claims
    known = len(claims.sources)
    for find in finders:
        find(tree)
    if len(claims.sources) == known and not any(map(claims.has, tree.photos)):
        remark = next(chain(tree.search.problems[-1:], note_leftovers(tree)), None)
        raise InputError(f"{tree.root}: found no photos with {_KINDS}" + (f" ({remark.message})" if remark else ""))
    return tree


def _telling_name(path: Path) -> str:
    """Among several paths, `data/train` and `data/valid/images` say what they are."""
    folder = Path(os.path.normpath(path.absolute() if path.is_dir() else path.absolute().parent))
    return folder.parent.name if is_role(folder.name) else folder.name


def _open_file(path: Path, search: Search) -> None:
    suffix, split = path.suffix.lower(), split_of(path.stem) or search.default_split
    search.claims.account_for(path)
    if suffix in SETTINGS_SUFFIXES:
        _open_settings_file(path, search)
    elif suffix == ".json":
        search.claims.add(open_coco(path, {split: path}, search.folders))
    elif suffix == ".xml":
        if not (source := open_cvat(path, split, search)).splits:
            raise InputError(f"{path}: it names no photos")
        search.claims.add(source)
    elif suffix in (".txt", ".list", ".lst"):
        source = open_lists(path, {path: split}, search)
        name_classes(source, names_files_around(path.parent), search)
        search.claims.add(source)
    else:
        raise InputError(f"{path}: a dataset is a folder, or a .yaml, .data, .json, .xml or .txt file")


def _open_settings_file(path: Path, search: Search) -> None:
    source = open_settings(path, search)
    if not source.splits:
        tree = Tree(path.parent, search)
        tree.yaml_names[path.parent] = source.names or []
        _search(tree, [find_yolo])
        return
    search.claims.add(source)
    # Its folder is searched only if the photos lie right there: it may as well be a project's or a home folder.
    if photo := next((record.photo for record in source.all_listed()), None):
        with suppress(OSError, ValueError):
            if path.parent.resolve() in photo.parent.resolve().parents[:2]:
                leave_out_unlisted([source], Tree(path.parent, search))
