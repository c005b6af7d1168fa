"""Finds the photos and videos that a path or glob stands for, each once, and names what it passes over."""

import glob
import os
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from yolo_cuda.media.frames import VIDEO_SUFFIXES, is_readable
from yolo_cuda.media.photos import PHOTO_SUFFIXES
from yolo_cuda.utils.errors import InputError, OnError, raise_error, warn_skipped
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
            warn_skipped(f"{folder}: left out, as results go there; name it as a source to read it")
        return found

    if is_folder:
        files = walk_files(path, lambda folder, _: is_skipped(folder), on_error)
    else:
        files = list(expand_glob(path, is_skipped, on_error))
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
    """Of a file's several names, keeps the first that leads through the fewest links."""

    def follow(path: str) -> tuple[str, int]:
        """The real path, and the number of links on the way."""
        folder, name = os.path.split(path)
        if not name:
            return os.path.realpath(folder), 0
        real_folder, links = follow_folder(folder)
        if name == ".." or os.path.islink(path):  # noqa: PTH114 (on strings, as `Path` takes longer than the system)
            return os.path.realpath(path), links + (name != "..")
        return os.path.join(real_folder, name), links  # noqa: PTH118

    follow_folder = cache(follow)
    chosen: dict[str, tuple[int, int, Path]] = {}
    for position, file in enumerate(files):
        real, links = follow(str(file))
        if real not in chosen or links < chosen[real][0]:
            chosen[real] = links, position, file
    return [file for _, _, file in sorted(chosen.values(), key=lambda choice: choice[1])]


def _media_among(files: Iterable[Path], source: PathLike) -> list[Path]:
    media: list[Path] = []
    others: list[Path] = []
    for file in files:
        if (suffix := file.suffix.lower()) not in _WITHOUT_PICTURES:
            (media if suffix in _MEDIA_SUFFIXES or is_readable(file) else others).append(file)
    if others:
        warn_skipped(f"{source}: skipped what cannot be read as a photo or video: {_examples(others)}")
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


def _nothing(on_error: OnError, message: str) -> list[Path]:
    on_error(InputError(message))
    return []
