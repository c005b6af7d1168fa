"""Finds the photos and videos that a path or glob stands for, each once, and names what it passes over."""

import glob
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from pathlib import Path

from yolo_cuda.media.frames import VIDEO_SUFFIXES, is_readable
from yolo_cuda.media.photos import PHOTO_SUFFIXES
from yolo_cuda.utils.errors import InputError, OnError, SkippedWarning, raise_error
from yolo_cuda.utils.files import PathLike, is_same_file
from yolo_cuda.utils.walk import expand_glob, walk_files

MAX_CAMERA = 999

_MEDIA_SUFFIXES = PHOTO_SUFFIXES | VIDEO_SUFFIXES
# Labels, settings, models and sidecars lie among photos by the thousand. They are neither opened nor mentioned.
_WITHOUT_PICTURES = frozenset(
    {".txt", ".xml", ".json", ".csv", ".yaml", ".yml", ".md", ".log", ".ini", ".py", ".xmp", ".aae", ".srt"}
    | {".names", ".labels", ".data", ".cfg", ".cache", ".weights", ".safetensors", ".onnx", ".pt"}
)
_NAMED_EXAMPLES = 5


def find_files(source: PathLike, skip: Path | None = None, on_error: OnError = raise_error) -> list[Path]:
    """Lists a file, or the photos and videos in a folder or glob, in sorted order.

    Files that may hold pictures but cannot be read as such are named in a `SkippedWarning`.

    Args:
        source: A file, a folder, or a pattern that matches files and folders.
        skip: A folder of earlier results, to leave out unless it is the source itself.
        on_error: Gets the error if the source is missing or holds nothing, and that of each unreadable folder.
    """
    path = Path(source)
    if not os.fspath(source):
        return _nothing(on_error, "the source is an empty name")
    is_folder = os.path.isdir(path)  # noqa: PTH112 (`Path.is_dir` raises on a name that is too long)
    if not is_folder and os.path.lexists(path):
        return [path]
    if "://" in str(source):
        return _nothing(on_error, f"{source}: no such file or folder; URLs are not opened")
    if not is_folder and glob.escape(str(path)) == str(path):
        return _nothing(on_error, f"{source}: no such file or folder")

    @cache
    def is_skipped(folder: Path) -> bool:
        if found := skip is not None and is_same_file(folder, skip):
            _warn(f"{folder}: left out, as results go there; name it as a source to read it")
        return found

    def prune(folder: Path, _: list[str]) -> bool:
        return is_skipped(folder)

    def matching_files() -> Iterator[Path]:
        for match in expand_glob(path, prune, on_error):
            if not match.is_dir():
                yield match
            elif not is_skipped(match):
                yield from walk_files(match, prune, on_error)

    files = walk_files(path, prune, on_error) if is_folder else matching_files()
    media = _media_among(_each_once(sorted(files, key=lambda file: file.parts)), source)
    return media or _nothing(on_error, f"{source}: no photos or videos found")


def find_inputs(arguments: Iterable[str], skip: Path, on_error: OnError) -> list[Path | int]:
    """The files and cameras that command-line arguments name, each once. A number is a camera unless it is a file.

    Args:
        arguments: Each is a camera's number or a source for `find_files`.
        skip: As for `find_files`.
        on_error: As for `find_files`.
    """
    inputs: list[Path | int] = []
    for argument in arguments:
        is_camera = argument.isdecimal() and len(argument) <= len(str(MAX_CAMERA)) and not Path(argument).exists()
        inputs += [int(argument)] if is_camera else find_files(argument, skip, on_error)
    files = set(_each_once(item for item in inputs if isinstance(item, Path)))
    return [item for item in dict.fromkeys(inputs) if isinstance(item, int) or item in files]


def _each_once(files: Iterable[Path]) -> list[Path]:
    """A file that goes by several names keeps the first, unless that is a link and a later one is not."""
    real_folder = cache(os.path.realpath)
    chosen: dict[tuple[str, str], Path] = {}
    for file in files:
        if os.path.islink(file):  # noqa: PTH114 (`Path.is_symlink` raises in a folder that may not be entered)
            chosen.setdefault(os.path.split(os.path.realpath(file)), file)
        else:
            folder, name = os.path.split(file)
            if (key := (real_folder(folder), name)) not in chosen or os.path.islink(chosen[key]):  # noqa: PTH114
                chosen.pop(key, None)
                chosen[key] = file
    return list(chosen.values())


def _media_among(files: Iterable[Path], source: PathLike) -> list[Path]:
    media: list[Path] = []
    others: list[Path] = []
    for file in files:
        if (suffix := file.suffix.lower()) not in _WITHOUT_PICTURES:
            (media if suffix in _MEDIA_SUFFIXES or is_readable(file) else others).append(file)
    if others:
        _warn(f"{source}: skipped what cannot be read as a photo or video: {_examples(others)}")
    return media


def _examples(files: Sequence[Path]) -> str:
    """All of a few files. Of many, one for each ending."""
    if len(files) <= _NAMED_EXAMPLES:
        return ", ".join(map(str, files))
    by_suffix: dict[str, list[Path]] = {}
    for file in files:
        by_suffix.setdefault(file.suffix.lower(), []).append(file)
    return ", ".join(
        f"{first} and {len(rest):,} like it" if rest else str(first) for first, *rest in by_suffix.values()
    )


def _warn(message: str) -> None:
    warnings.warn(message, SkippedWarning, stacklevel=1)


def _nothing(on_error: OnError, message: str) -> list[Path]:
    on_error(InputError(message))
    return []
