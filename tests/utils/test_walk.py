from pathlib import Path

import pytest

from yolo_cuda.utils.walk import expand_glob, walk_files


@pytest.fixture
def tree(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("in/z.jpg", "in/[b]/c.jpg", "in/[b]/d.txt", "in/.git/e.jpg", "in/._z.jpg", "far/f.jpg", "g.jpg"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    links = {"in/A": "[b]", "in/loop": ".", "in/[b]/up": "../..", "in/x": "../far", "in/y": "../far", "far/in": "../in"}
    for link, target in (links | {"in/self": "self"}).items():
        Path(link).symlink_to(target)
    return Path("in")


def test_each_folder_is_listed_once_and_by_its_own_name(tree):
    assert list(map(str, walk_files(tree))) == ["in/self", "in/z.jpg", "in/[b]/c.jpg", "in/[b]/d.txt", "in/x/f.jpg"]


def test_a_folder_can_be_skipped_for_what_it_holds(tree):
    found = walk_files(tree, skip=lambda folder, names: "d.txt" in names or "z.jpg" in names)
    assert [path.name for path in found] == ["self", "z.jpg", "f.jpg"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("in/**/*.jpg", ["in/[b]/c.jpg", "in/x/f.jpg", "in/z.jpg"]),
        ("i?/**/c.*", ["in/[b]/c.jpg"]),
        ("**/f.jpg", ["far/f.jpg"]),
        ("in/*.jpg", ["in/z.jpg"]),
        ("in/[b]/*.jpg", ["in/[b]/c.jpg"]),
        ("in/[b]/*/*.jpg", []),
        ("in/._*", ["in/._z.jpg"]),
        ("i?/[[]*", ["in/[b]/c.jpg", "in/[b]/d.txt"]),
        ("gone/**/*.jpg", []),
    ],
)
def test_a_glob_does_not_go_round_loops(tree, pattern, expected):
    assert sorted({str(path) for path in expand_glob(Path(pattern), lambda folder: False)}) == expected


def test_a_folder_that_cannot_be_listed_is_reported(tmp_path):
    errors = []
    assert walk_files(tmp_path / "gone", on_error=errors.append) == []
    assert [error.filename for error in errors] == [str(tmp_path / "gone")]
    with pytest.raises(FileNotFoundError):
        walk_files(tmp_path / "gone")
