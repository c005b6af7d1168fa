import os
from collections import Counter

import pytest

from tests import peers
from yolo_cuda.compat.patching import unpatch
from yolo_cuda.ops import native


@pytest.fixture(scope="session", autouse=True)
def release(tmp_path_factory):
    """The release of ultralytics that can be imported."""
    release = os.environ.get("YOLO_CUDA_PEER_RELEASE", peers.LATEST)
    peers.allow_import(tmp_path_factory.mktemp("settings"), release)
    return release


@pytest.fixture(autouse=True)
def unpatched_afterwards():
    yield
    unpatch()


@pytest.fixture
def kernel_calls(monkeypatch):
    """Counts the uses of each of the extension's functions."""
    calls, extension = Counter(), native.lib

    class Counting:
        def __getattr__(self, name):
            calls[name] += 1
            return getattr(extension, name)

    monkeypatch.setattr(native, "lib", Counting())
    return calls
