import hashlib
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

import yolo_cuda as yc
from tests.models.support import refusal
from yolo_cuda.weights.download import cache_folder, locate_weights
from yolo_cuda.weights.official import OFFICIAL_FILES, OfficialFile

CONTENT = bytes(range(256)) * 1000


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The folder that a server on loopback offers in place of the author's."""
    folder = tmp_path / "served"
    folder.mkdir()
    small = OfficialFile("small.weights", len(CONTENT), hashlib.sha256(CONTENT).hexdigest(), "tiny")
    monkeypatch.setitem(OFFICIAL_FILES, "small", small)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        monkeypatch.setenv("YOLO_CUDA_WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield folder
        server.shutdown()


def test_weights_are_downloaded_once(served):
    (served / "small.weights").write_bytes(CONTENT)
    path = locate_weights("small")
    (served / "small.weights").unlink()
    assert locate_weights("small") == path == cache_folder() / "small.weights"
    assert path.read_bytes() == CONTENT


def test_official_weights_load_by_name(served, darknet):
    (served / "yolov3-tiny.weights").symlink_to(darknet / "yolov3-tiny.weights")
    assert yc.load("yolov3-tiny").names[16] == "dog"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "not found"),
        (CONTENT[:100], "got 100"),
        (CONTENT * 9, "expected 256000 bytes"),
        (CONTENT[::-1], "SHA-256"),
    ],
    ids=["missing", "short", "long", "altered"],
)
def test_a_failed_download_says_where_to_get_and_put_the_file(served, content, cause):
    if content:
        (served / "small.weights").write_bytes(content)
    message = refusal(locate_weights, "small")
    assert cause in message
    assert "http://127.0.0.1:" in message
    assert f"save it as {cache_folder() / 'small.weights'}" in message
    assert not list(cache_folder().iterdir())


def test_a_damaged_file_in_the_cache_is_named_and_kept(served):
    cache_folder().mkdir()
    (cache_folder() / "small.weights").write_bytes(b"half")
    assert "delete it to download it again" in refusal(locate_weights, "small")
    assert (cache_folder() / "small.weights").exists()


def test_a_backbone_cannot_detect(tmp_path):
    cache_folder().mkdir()
    with (cache_folder() / "darknet53.conv.74").open("wb") as file:
        file.truncate(OFFICIAL_FILES["darknet53"].size)
    assert "backbone without heads" in refusal(yc.load, "darknet53")
