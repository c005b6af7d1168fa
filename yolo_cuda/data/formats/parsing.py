"""Lines, XML and JSON from files of a bounded size. A fault names its file and line."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ParseError, TreeBuilder
from xml.parsers.expat import ErrorString

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import XMLParser

from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import read_text, require_file

MAX_SETTINGS_BYTES = 1 << 20  # data.yaml, .data
MAX_LABEL_BYTES = 16 << 20  # the labels of one photo
MAX_INDEX_BYTES = 2 << 30  # the labels of a whole split
HEAD_BYTES = 1 << 16


class _Node(Element):
    line = 0


def read_bytes(path: Path, max_bytes: int) -> bytes:
    if (size := require_file(path).stat().st_size) > max_bytes:
        raise InputError(f"{path}: {size:,} bytes is above the limit of {max_bytes:,} for this kind of file")
    return path.read_bytes()


def head(path: Path) -> bytes:
    """The start of a file, to tell its kind by. It is ASCII where the file is, also if that is saved as UTF-16."""
    with suppress(OSError, InputError), require_file(path).open("rb") as file:
        return file.read(HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe")
    return b""


def first_line(path: Path) -> str:
    """The first line that is neither blank nor a comment, to tell a file's kind by."""
    lines = map(str.strip, head(path).decode(errors="replace").splitlines())
    return next((line for line in lines if line and not line.startswith("#")), "")


def numbered_lines(path: Path, max_bytes: int) -> Iterator[tuple[int, str]]:
    """The lines that are neither blank nor comments, counted from 1."""
    for number, line in enumerate(read_text(path, max_bytes).split("\n"), 1):
        if (line := line.strip()) and not line.startswith("#"):
            yield number, line


def parse_xml(path: Path, max_bytes: int) -> Any:
    """The top element. Tags are in lower case without their namespace, and each element has its `line`."""

    def make_node(tag: str, attributes: dict[str, str]) -> _Node:
        node = _Node(tag.rpartition("}")[2].lower(), attributes)
        node.line = expat.CurrentLineNumber
        return node

    parser = XMLParser(target=TreeBuilder(element_factory=make_node))
    expat, content = parser.parser, read_bytes(path, max_bytes)
    try:
        parser.feed(content)
        return parser.close()
    except DefusedXmlException:
        raise InputError(f"{path}, line {expat.CurrentLineNumber}: XML entities are never expanded") from None
    except ParseError as error:
        raise InputError(f"{path}, line {error.position[0]}: not valid XML ({ErrorString(error.code)})") from None
    except (ValueError, LookupError):
        raise InputError(f"{path}, line 1: its encoding is not supported; save the file as UTF-8") from None


def text_of(parent: Element, tag: str) -> str:
    return parent.findtext(tag, "").strip()


def parse_json(path: Path, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    content = read_bytes(path, MAX_INDEX_BYTES)
    try:
        return json.loads(content, object_hook=object_hook)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: not valid JSON ({error.msg}, column {error.colno})") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save the file as UTF-8") from None
    except (ValueError, RecursionError):
        raise InputError(f"{path}: the JSON is nested too deeply or holds an overlong number") from None


def json_objects(content: Any, key: str, path: Path, format: str) -> list[dict[str, Any]]:
    entries = content.get(key) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise InputError(f"{path}: not {format} labels, which hold a list of objects under {key!r}")
    return entries
