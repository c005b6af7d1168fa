"""Listing folders and expanding globs. Links are followed, but no folder is entered twice."""

import fnmatch
import glob
import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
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


def expand_glob(pattern: Path, skip: Callable[[Path], bool], on_error: OnError = raise_error) -> Iterator[Path]:
    """Yields the files that a pattern matches, and those below the folders that it matches, by the rules of `walk`.

    Args:
        pattern: A path with `*`, `?`, `[...]` or `**`. A part also matches its own spelling, as `trip [2024]` does.
        skip: Says whether to leave out a folder that the pattern does not spell out.
        on_error: As for `walk`.
    """

    def prune(folder: Path, _: list[str]) -> bool:
        return skip(folder)

    def expand(path: Path, parts: Sequence[str]) -> Iterator[Path]:
        if not os.path.isdir(path):  # noqa: PTH112 (`Path.is_dir` raises on a name that is too long)
            if not parts and os.path.lexists(path):
                yield path
        elif not parts or parts == ("**",):
            yield from walk_files(path, prune, on_error)
        elif parts[0] == "**":
            for folder in walk(path, prune, on_error):
                yield from expand(folder, parts[1:])
        elif glob.escape(parts[0]) == parts[0]:
            yield from expand(path / parts[0], parts[1:])
        else:
            for entry in _matching_entries(path, parts[0], on_error):
                match = path / entry.name
                if len(parts) == 1 and entry.is_file(follow_symlinks=False):  # spares most matches a system call
                    yield match
                elif not (_is_loop(match) or skip(match)):
                    yield from expand(match, parts[1:])

    return expand(Path(), pattern.parts)


def _matching_entries(folder: Path, pattern: str, on_error: OnError) -> list[os.DirEntry[str]]:
    """As in a shell, a hidden name is matched only by a pattern that starts with a dot."""
    try:
        with os.scandir(folder) as listing:
            entries = {entry.name: entry for entry in listing if entry.name[0] != "." or pattern[0] == "."}
    except OSError as error:
        on_error(error)
        return []
    return [entries[name] for name in entries.keys() & {pattern, *fnmatch.filter(entries, pattern)}]


def _is_loop(path: Path) -> bool:
    return path.is_symlink() and path.parent.resolve().is_relative_to(os.path.realpath(path))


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
