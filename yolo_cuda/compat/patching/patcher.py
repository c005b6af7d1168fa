"""`patch`: which modules to watch, and what has been replaced in them."""

import sys
from collections.abc import Mapping
from functools import partial
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple, Self

from yolo_cuda.compat.comparison import comparing
from yolo_cuda.compat.patching import anchor_based, torchvision, ultralytics
from yolo_cuda.compat.patching.import_hook import AfterImport
from yolo_cuda.compat.patching.replacement import Differs, Piece, Replacement, is_traced


class _Target(NamedTuple):
    package: str
    pieces: Mapping[str, Piece]


_TARGETS = {  # by the module whose import they wait for
    "ultralytics": _Target("ultralytics", ultralytics.PIECES),
    "yolov5.utils.general": _Target("yolov5", {"NMS": anchor_based.yolov5_nms}),
    "yolov5.utils.loss": _Target("yolov5", {"loss": anchor_based.yolov5_loss}),
    "utils.general": _Target("yolov5", {"NMS": anchor_based.yolov5_nms}),
    "utils.loss": _Target("yolov5", {"loss": anchor_based.yolov5_loss}),
    "pytorchyolo.utils.utils": _Target("pytorchyolo", {"NMS": anchor_based.pytorchyolo_nms}),
    "pytorchyolo.utils.loss": _Target("pytorchyolo", {"loss": anchor_based.pytorchyolo_loss}),
    "torchvision": _Target("torchvision", torchvision.PIECES),
}
PACKAGES = tuple(dict.fromkeys(target.package for target in _TARGETS.values()))


class Patch:
    """What `patch` has done in this process. Its `str` is the line that says so, and `with` undoes it at the end.

    Attributes:
        replaced: For each package, the pieces that run on yolo_cuda's kernels.
        kept: For each package, the pieces and uses that keep the original, with the reasons.
    """

    def __init__(self) -> None:
        self.replaced: dict[str, list[str]] = {}
        self.kept: dict[str, list[str]] = {}
        self._verbose = True
        self._watched: dict[str, _Target] = {}
        self._visited: list[ModuleType] = []
        self._replacements: list[Replacement] = []
        self._refused: set[tuple[str, str, str]] = set()
        self._hook = AfterImport(self._watched, self._after_import)

    def undo(self) -> None:
        """Puts every original back, and stops waiting for imports."""
        if self._hook in sys.meta_path:
            sys.meta_path.remove(self._hook)
        while self._replacements:
            self._replacements.pop().undo()
        for record in (self.replaced, self.kept, self._watched, self._visited, self._refused):
            record.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        packages = dict.fromkeys(target.package for target in self._watched.values())
        clauses = [self._clause(package) for package in packages if self._has_visited(package)]
        if waiting := [package for package in packages if not self._has_visited(package) and find_spec(package)]:
            clauses.append(f"Will patch on import: {', '.join(waiting)}")
        return f"yolo_cuda: {'. '.join(clauses) or 'found nothing to patch'}."

    def _has_visited(self, package: str) -> bool:
        return package in self.replaced or package in self.kept

    def _clause(self, package: str) -> str:
        kept = f", and kept {'; '.join(self.kept[package])}" if package in self.kept else ""
        return f"In {package}, replaced {', '.join(self.replaced.get(package, ['nothing']))}{kept}"

    def _say(self, line: str) -> None:
        if self._verbose:
            print(line, file=sys.stderr)

    def _watch(self, packages: tuple[str, ...], verbose: bool) -> None:
        self._verbose = verbose
        self._watched.update({name: target for name, target in _TARGETS.items() if target.package in packages})
        # The comparisons import modules of their own, which then belong in this line and not in one more.
        while unvisited := [name for name in self._watched if self._is_unvisited(sys.modules.get(name))]:
            self._visit(unvisited[0], sys.modules[unvisited[0]])
        if self._hook not in sys.meta_path:
            sys.meta_path.insert(0, self._hook)
        self._say(str(self))

    def _is_unvisited(self, module: ModuleType | None) -> bool:
        return module is not None and module not in self._visited

    def _after_import(self, module: ModuleType) -> None:
        name = module.__name__
        if name in self._watched and self._is_unvisited(module) and self._visit(name, module):
            self._say(f"yolo_cuda: {self._clause(self._watched[name].package)}.")

    def _visit(self, name: str, module: ModuleType) -> bool:
        """Returns whether the module is what its name suggests."""
        self._visited.append(module)
        if name.startswith("utils.") and not anchor_based.is_in_yolov5_checkout(module):
            return False
        package, pieces = self._watched[name]
        if is_traced():  # the comparisons would end up in the graph
            self.kept.setdefault(package, []).append(f"its {', '.join(pieces)}, imported during a trace")
            return True
        for label, piece in pieces.items():
            try:
                with comparing():
                    swaps, limits = piece(module)
            except Differs:
                swaps, limits = [], [f"its {label}, whose results differ from ours"]
            except Exception as error:  # their code may have changed in any way, and the program must go on
                swaps, limits = [], [f"its {label}, which could not be compared ({_one_line(repr(error))})"]
            self._replacements += [Replacement(swap, partial(self._refuse, package, label)) for swap in swaps]
            if swaps and label not in self.replaced.get(package, ()):  # yolov5 may be there as package and checkout
                self.replaced.setdefault(package, []).append(label)
            if limits:
                self.kept.setdefault(package, []).extend(limits)
        return True

    def _refuse(self, package: str, label: str, reason: str) -> None:
        """Says so once for each kind of reason, whatever numbers are in it."""
        kind = (package, label, "".join(filter(str.isalpha, reason)))
        if kind not in self._refused:
            self._refused.add(kind)
            entry = f"its {label} for one use: {_one_line(reason)}"
            self.kept.setdefault(package, []).append(entry)
            self._say(f"yolo_cuda: In {package}, kept {entry}.")


def _one_line(text: str) -> str:
    return " ".join(text.split())


_patch = Patch()


def patch(*packages: str, verbose: bool = True) -> Patch:
    """Puts yolo_cuda's kernels into ultralytics, yolov5, pytorchyolo and torchvision, now or when they are imported.

    Each piece is first compared with the installed one. A piece that differs, and any use that the kernels do not
    cover, keeps the original. Calling it again adds to what is patched.

    Args:
        packages: Which of those four to patch; all by default. "yolov5" includes checkouts of yolov5 and yolov3.
        verbose: Whether to say on standard error, in one line, what was replaced and what was kept.

    Returns:
        The record of that, which is kept up to date and can undo it.
    """
    if unknown := [package for package in packages if package not in PACKAGES]:
        raise ValueError(f"cannot patch {unknown[0]!r}; the packages are {', '.join(PACKAGES)}")
    _patch._watch(packages or PACKAGES, verbose)
    return _patch


def unpatch() -> None:
    """Undoes `patch`, also for models that exist already."""
    _patch.undo()
