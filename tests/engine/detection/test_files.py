import shutil
from pathlib import Path

import pytest

from tests.media.support import HEIC, greys, write_clip
from yolo_cuda.engine.detection.files import find_files, find_inputs
from yolo_cuda.utils.errors import SkippedWarning

pytestmark = pytest.mark.filterwarnings("error")
PHOTOS = ["album/a.png", "album/b.PNG", "album/sub/ç.png"]


@pytest.fixture(autouse=True)
def beside_the_album(album, monkeypatch):
    monkeypatch.chdir(album.parent)


@pytest.mark.parametrize("source", ["album", "album/*", "album/**", "album/**/*", "**/*.[pP]*", "*"])
def test_folders_and_globs_give_each_file_once(source):
    for link, target in {"album/0.png": "a.png", "album/again": ".", "album/sub/up": ".."}.items():
        Path(link).symlink_to(target)
    for litter in ("album/._a.png", "album/a.txt"):
        Path(litter).touch()
    assert list(map(str, find_files(source))) == PHOTOS


def test_a_file_that_is_named_twice_is_read_once(album):
    errors = []
    inputs = find_inputs(["album/sub", "gone", "7", str(album / "sub/../a.png"), "album"], Path("runs"), errors.append)
    assert [getattr(item, "name", item) for item in inputs] == ["ç.png", 7, "a.png", "b.PNG"]
    assert list(map(str, errors)) == ["gone: no such file or folder"]


def test_pictures_are_found_by_content_or_else_named(album):
    shutil.copy(HEIC, "album/c.HEIC")
    shutil.copy("album/a.png", "album/d")
    write_clip(album / "e.ts", greys(2))
    for name in ("album/f.jxl", "album/g.zip"):
        Path(name).write_text("something else")
    shutil.copy("album/a.png", "album/h.NEF")
    with pytest.warns(SkippedWarning, match="album/f.jxl, album/g.zip, album/h.NEF$"):
        assert [path.name for path in find_files("album")] == ["a.png", "b.PNG", "c.HEIC", "d", "e.ts", "ç.png"]


def test_many_skipped_files_are_counted_by_ending():
    for number in range(9):
        Path(f"album/{number}.{'cr2' if number else 'psd'}").touch()
    with pytest.warns(SkippedWarning, match="album/0.psd, album/1.cr2 and 7 like it$"):
        find_files("album")


@pytest.mark.parametrize("source", ["album", "album/*", "album/**/*"])
def test_the_results_folder_is_left_out_with_a_word(source):
    with pytest.warns(SkippedWarning, match="album/sub: left out") as caught:
        assert list(map(str, find_files(source, skip=Path("album/sub")))) == PHOTOS[:2]
    assert len(caught) == 1
    assert list(map(str, find_files("album/sub", skip=Path("album/sub")))) == PHOTOS[2:]


@pytest.mark.parametrize("source", ["album/*/*.png", "album/*/**/*.png", "*/*/*"])
def test_a_wildcard_does_not_lead_through_the_results_folder(source):
    shutil.copytree("album/sub", "album/out")
    with pytest.warns(SkippedWarning, match="album/out: left out"):
        assert list(map(str, find_files(source, skip=Path("album/out")))) == PHOTOS[2:]
