"""Reads `data.yaml` and Darknet's `.data` as keys and values, and their classes. Nothing in them is run."""

from pathlib import Path
from typing import Any

import yaml

from yolo_cuda.data.formats.parsing import MAX_SETTINGS_BYTES, numbered_lines
from yolo_cuda.data.records import MAX_CLASSES, checked_names, quoted, to_number
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import read_text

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


def read_darknet_data(path: Path) -> dict[str, str]:
    settings: dict[str, str] = {}
    for number, line in numbered_lines(path, MAX_SETTINGS_BYTES):
        key, equals, value = (part.strip().strip("\"'") for part in line.partition(" #")[0].partition("="))
        if line.startswith(";"):
            continue
        if not equals:
            raise InputError(f"{path}, line {number}: expected `key = value`, got {quoted(line)}")
        if settings.setdefault(key.lower(), value) != value:
            raise InputError(f"{path}, line {number}: {quoted(key)} is given twice")
    return {key: value for key, value in settings.items() if value}


def yaml_names(names: Any, path: Path) -> list[str] | None:
    if names is None:
        return None
    if isinstance(names, dict):
        if missing := [label for label in range(len(names)) if str(label) not in names]:
            raise InputError(f"{path}: names must be numbered from 0 without gaps, but {missing[0]} is missing")
        names = [names[str(label)] for label in range(len(names))]
    if not isinstance(names, list):
        raise InputError(f"{path}: names must be a list such as [cat, dog], got {quoted(names)}")
    return checked_names(names, path)


def with_count(names: list[str] | None, stated: Any, path: Path) -> list[str] | None:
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
