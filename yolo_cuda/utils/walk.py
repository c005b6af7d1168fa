"""Listing folders and expanding globs. Links are followed, but no folder is entered twice."""

import glob
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from yolo_cuda.utils.errors import OnError, raise_error

Skip = Callable[[Path, list[str]], bool]


def walk(root: Path, skip: Skip | None = None, on_error: OnError = raise_error) -> dict[Path, list[str]]:
    """Lists a tree without its hidden files and folders.

    A folder that can be reached in several ways goes by its own name rather than by a link's. A link to a folder
    that holds `root` is a loop, and is not followed.

    Args:
        root: The folder to start from.
        skip: Takes a folder below `root` and the names of its files, and says whether to leave it out with all below.
        on_error: Gets the error of each folder that cannot be listed.

    Returns:
        The sorted names of the files in each folder. Folders are sorted too, each before its subfolders.
    """
    listings: dict[Path, list[str]] = {}
    seen = {_identity(parent) for parent in root.resolve().parents}
    waiting = deque([root])
    while waiting:
        folder = waiting.popleft()
        try:
            if (identity := _identity(folder)) in seen:
                continue
            seen.add(identity)
            names, subfolders, links = _list(folder)
        except OSError as error:
            on_error(error)
            continue
        if folder is root or not (skip and skip(folder, names)):
            listings[folder] = names
            waiting.extendleft(map(folder.joinpath, reversed(subfolders)))
            waiting.extend(map(folder.joinpath, links))
    return {folder: listings[folder] for folder in sorted(listings, key=lambda folder: folder.parts)}


def walk_files(root: Path, skip: Skip | None = None, on_error: OnError = raise_error) -> list[Path]:
    """The files of `walk`, which takes the same arguments, as paths."""
    return [folder / name for folder, names in walk(root, skip, on_error).items() for name in names]


def expand_glob(pattern: Path, skip: Skip | None = None, on_error: OnError = raise_error) -> Iterator[Path]:
    """Yields what a pattern matches, in no fixed order. `**` stands for the folders that `walk` lists.

    Args:
        pattern: A path with `*`, `?`, `[...]` or `**`.
        skip: As for `walk`.
        on_error: As for `walk`.
    """
    parts = pattern.parts
    split = parts.index("**") if "**" in parts else len(parts)
    matches = map(Path, glob.iglob(str(Path(*parts[:split]))))  # noqa: PTH207 (patterns may be absolute)
    if split == len(parts):
        yield from matches
        return
    for base in filter(Path.is_dir, matches):
        for folder in walk(base, skip, on_error):
            yield from expand_glob(Path(glob.escape(str(folder)), *(parts[split + 1 :] or "*")), skip, on_error)


def _identity(folder: Path) -> tuple[int, int]:
    status = folder.stat()
    return status.st_dev, status.st_ino


def _list(folder: Path) -> tuple[list[str], list[str], list[str]]:
    """The sorted names of a folder's files, subfolders and links to folders. A broken link counts as a file."""
    files, subfolders, links = [], [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_dir(follow_symlinks=False):
                subfolders.append(entry.name)
            elif entry.is_symlink() and os.path.isdir(entry):  # noqa: PTH112 (`entry.is_dir` raises on a loop of links)
                links.append(entry.name)
            else:
                files.append(entry.name)
    return sorted(files), sorted(subfolders), sorted(links)
