"""Files that say where a YOLO dataset's parts are: `data.yaml` and Darknet's `.data`. Nothing in them is run."""

from functools import partial
from pathlib import Path
from typing import Any

import yaml

from yolo_cuda.data.formats.folders import (
    MAX_SETTINGS_BYTES,
    Folders,
    as_path,
    is_folder,
    numbered_lines,
    photos_among,
    read_class_names,
    walk,
)
from yolo_cuda.data.formats.lists import listed_photos, places_around
from yolo_cuda.data.formats.yolo import open_yolo_folder, read_yolo_split
from yolo_cuda.data.records import MAX_CLASSES, Listing, Problem, Record, SplitReader, checked_names, quoted, to_number
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import read_text

_SPLIT_KEYS = {"train": "train", "val": "val", "valid": "val", "validation": "val", "test": "test"}
_NULLS: tuple[Any, ...] = ("", "~", "null", "Null", "NULL", "None", [])


class _TextLoader(yaml.BaseLoader):
    """Builds only text, lists and mappings, so that the classes `no`, `007` and `1.10` keep their names."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                raise yaml.MarkedYAMLError(problem=f"{quoted(key.value)} is given twice", problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def read_yaml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    try:
        settings = yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{path}{line}: not valid YAML ({str(error.problem)[:200]})") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not valid YAML ({str(error).splitlines()[0]})") from None
    except RecursionError:
        raise InputError(f"{path}: the YAML is nested too deeply") from None
    pairs = settings.items() if isinstance(settings, dict) else ()
    return {key.strip().lower(): value for key, value in pairs if value not in _NULLS}


def open_yaml(path: Path) -> Listing:
    settings = read_yaml(path)
    names = _counted(_yaml_names(settings.get("names"), path), settings.get("nc"), path)
    splits: dict[str, SplitReader] = {
        split: partial(_read_yaml_split, path, settings, key, names)
        for key, split in _SPLIT_KEYS.items()
        if key in settings
    }
    if not splits and names and (listing := open_yolo_folder(path.parent, walk(path.parent), names)):
        return listing
    return _listing(path, splits, names)


def open_darknet(path: Path) -> Listing:
    settings: dict[str, str] = {}
    for number, line in numbered_lines(path, MAX_SETTINGS_BYTES):
        key, equals, value = (part.strip().strip("\"'") for part in line.partition(" #")[0].partition("="))
        if line.startswith(";"):
            continue
        if not equals:
            raise InputError(f"{path}, line {number}: expected `key = value`, got {quoted(line)}")
        if settings.setdefault(key.lower(), value) != value:
            raise InputError(f"{path}, line {number}: {quoted(key)} is given twice")

    def file_of(key: str) -> Path:
        folders = Folders()
        if found := folders.as_on_disk(folders.locate([settings[key]], places_around(path))[0]):
            return found
        raise InputError(f"{path}: {key} is {quoted(settings[key])}, but there is no such file")

    names = _counted(
        read_class_names(file_of("names")) if settings.get("names") else None, settings.get("classes"), path
    )

    def read(key: str, problems: list[Problem]) -> list[Record]:
        return read_yolo_split(listed_photos(file_of(key), [path.parent]), names, problems, listed=True)

    return _listing(path, {split: partial(read, key) for key, split in _SPLIT_KEYS.items() if settings.get(key)}, names)


def _listing(path: Path, splits: dict[str, SplitReader], names: list[str] | None) -> Listing:
    if not splits:
        raise InputError(f"{path}: it names no photos; expected at least one of the keys train, val and test")
    return Listing("YOLO", splits, names)


def _yaml_names(names: Any, path: Path) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, dict):
        if missing := [label for label in range(len(names)) if str(label) not in names]:
            raise InputError(f"{path}: names must be numbered from 0 without gaps, but {missing[0]} is missing")
        names = [names[str(label)] for label in range(len(names))]
    if not isinstance(names, list):
        raise InputError(f"{path}: names must be a list such as [cat, dog], got {quoted(names)}")
    return checked_names(names, path)


def _counted(names: list[str] | None, stated: Any, path: Path) -> list[str] | None:
    """Holds the names to the stated class count, or numbers the classes where there is only the count."""
    if stated is None:
        return names
    try:
        count = to_number(stated)
    except InputError as error:
        raise InputError(f"{path}: the class count {error}") from None
    if not (count.is_integer() and 1 <= count <= MAX_CLASSES):
        raise InputError(f"{path}: the class count must be a whole number from 1 to {MAX_CLASSES:,}, got {count:g}")
    if names is not None and len(names) != count:
        raise InputError(f"{path}: the class count is {count:g}, but there are {len(names)} names")
    return names or [str(label) for label in range(int(count))]


def _read_yaml_split(
    path: Path, settings: dict[str, Any], key: str, names: list[str] | None, problems: list[Problem]
) -> list[Record]:
    records = []
    entries = settings[key] if isinstance(settings[key], list) else [settings[key]]
    for place in dict.fromkeys(_find_entry(path, settings, key, entry) for entry in entries):
        listed = not place.is_dir()
        photos = listed_photos(place) if listed else photos_among(walk(place))
        records += read_yolo_split(photos, names, problems, listed, keypoints="kpt_shape" in settings)
    return records


def _find_entry(path: Path, settings: dict[str, Any], key: str, entry: Any) -> Path:
    root = settings.get("path", ".")
    for name, value in (("path", root), (key, entry)):
        if not isinstance(value, str):
            raise InputError(f"{path}: {name} must be a path, got {quoted(value)}")
    here, given = path.parent, as_path(entry)
    roots = [base / as_path(root) for base in (here, here.parent, Path())] if "path" in settings else []
    is_root_gone = bool(roots) and not any(map(is_folder, roots))
    roots = [*filter(is_folder, roots), here]
    spellings = [given]
    if given.parts[:1] == ("..",):  # Roboflow writes ../train/images for a folder that lies beside the file
        spellings.insert(0 if "roboflow" in settings else 1, Path(*given.parts[1:]))
    folders = Folders()
    for place in (base / spelling for spelling in spellings for base in roots):
        if is_folder(place) or folders.as_on_disk(place):
            return folders.as_on_disk(place) or place
    never_run = "; its download key is never run" if "download" in settings else ""
    if is_root_gone:
        raise InputError(f"{path}: path is {quoted(root)}, but there is no such folder{never_run}")
    raise InputError(f"{path}: {key} is {quoted(entry)}, but there is no {str(roots[0] / given)[:300]}{never_run}")
