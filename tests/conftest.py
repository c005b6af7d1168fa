import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

pytest_plugins = [f"tests.fixtures.{path.stem}" for path in sorted((ROOT / "tests/fixtures").glob("[!_]*.py"))]


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "emulated_module" in item.fixturenames:
            item.add_marker(pytest.mark.emulated)
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="takes long: pass --slow"))


def find_real_data():
    """The folder with `bccd/` and `darknet/`."""
    folder = Path(os.environ.get("YOLO_CUDA_DATA", ROOT.parent / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no real data: set YOLO_CUDA_DATA to the folder that holds bccd/ and darknet/")
    return folder


@pytest.fixture(scope="session")
def real_data():
    return find_real_data()
