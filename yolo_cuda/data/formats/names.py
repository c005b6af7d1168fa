"""Files of class names, and which labels each of them speaks for."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from yolo_cuda.common.class_names import read_names
from yolo_cuda.data.formats.splits import is_role, splits_among
from yolo_cuda.data.formats.tree import Search, Tree
from yolo_cuda.data.records import checked_names
from yolo_cuda.data.source import Source
from yolo_cuda.utils.errors import InputError


def is_names_file(name: str) -> bool:
    name = name.lower()
    is_known = name in ("classes.txt", "_darknet.labels") or name.endswith((".names", "_classes.txt"))
    return is_known and not name.startswith(".")


def is_names_or_readme(name: str) -> bool:
    return is_names_file(name) or name.upper().startswith("README")


def names_files_around(folder: Path) -> list[Path]:
    """Those in a folder or, if it is only a dataset's `images` or `train`, in the nearest above it that has any."""
    found = sorted(file for file in folder.iterdir() if is_names_file(file.name))
    if not found and _is_inside_dataset(folder):
        return names_files_around(folder.parent if folder.name else folder.absolute().parent)
    return found


def _is_inside_dataset(folder: Path) -> bool:
    return _is_part(folder.absolute()) or folder.absolute().parent.name == "images"


def _is_part(folder: Path) -> bool:
    return is_role(folder.name) or bool(splits_among([folder.name]))


def name_classes(source: Source, files: list[Path], search: Search) -> None:
    """Gives a source the names in these files, which must agree."""
    if not files:
        return
    source.names = checked_names(read_names(files[0]), files[0])
    for file in files:
        search.claims.account_for(file)
        if read_names(file) != source.names:
            raise InputError(f"{files[0]} and {file} list different classes; keep only the right one")
    compact = read_names(files[0], skip_spacing=True)
    if compact != source.names:
        # The blank lines are only layout if the labels use their numbers, and need no others.
        used = source.labels_in_use()
        if max(used, default=0) < len(compact) and any(source.names[label] == str(label) for label in used):
            source.names = compact


def _differ(files: list[Path]) -> bool:
    """A file that cannot be read is reported once its labels are used."""
    with suppress(InputError, OSError):
        return len({tuple(read_names(file)) for file in files}) > 1
    return False


class NamesFiles:
    """A names file speaks for the labels in and below its dataset's folder, unless another is nearer to them."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._files: dict[Path, list[Path]] = {folder: [] for folder in tree.yaml_names}
        by_scope: dict[Path, list[Path]] = {}
        for file in (folder / name for folder, names in tree.listings.items() for name in filter(is_names_file, names)):
            by_scope.setdefault(self._scope_of(file, within_split=False), []).append(file)
        for files in by_scope.values():
            # labelImg numbers each folder's classes as they turn up, so train and val may each need their own.
            are_apart = all(tree.is_in_split(file.parent) for file in files) and _differ(files)
            for file in files:
                self._files.setdefault(self._scope_of(file, are_apart), []).append(file)
        if not self._files and _is_inside_dataset(tree.root) and (files := names_files_around(tree.root)):
            self._files[tree.root] = files
        # Such as cfg/obj.names, which has no labels of its own to speak for.
        self._spare = tuple(scope for scope in self._files if not tree.has_photos_below(tree.home_of(scope)))
        self._by_home: dict[Path, tuple[Path, ...]] = {}
        for scope in self._files:
            self._by_home[tree.home_of(scope)] = (*self._by_home.get(tree.home_of(scope), ()), scope)

    def _scope_of(self, file: Path, within_split: bool) -> Path:
        tree, scope = self._tree, file.parent
        while scope != tree.home_of(scope) and _is_part(scope) and (tree.is_in_split(scope.parent) or not within_split):
            scope = scope.parent
        return scope

    def scopes_for(self, *folders: Path) -> tuple[Path, ...]:
        """The folders whose names files apply to a label's folder or, failing that, to its photo's."""
        nearest = (each for folder in folders for each in (folder, *folder.parents) if each in self._files)
        if scope := next(nearest, None):
            return (scope,)
        return self._by_home.get(self._tree.home_of(folders[-1]), self._spare)

    def apply(self, source: Source, scopes: Iterable[Path]) -> None:
        scopes = list(scopes)
        source.names = next(filter(None, map(self._tree.yaml_names.get, scopes)), None)
        if source.names is None:
            name_classes(source, [file for scope in scopes for file in self._files[scope]], self._tree.search)
