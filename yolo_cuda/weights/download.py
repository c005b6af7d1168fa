"""Fetches official weights by name, once, into the user's cache."""

import os
from http.client import HTTPException
from pathlib import Path

from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, replacing
from yolo_cuda.weights.official import OFFICIAL_FILES, OfficialFile

DEFAULT_URL = "https://pjreddie.com/media/files"
TIMEOUT_SECONDS = 30


def cache_folder() -> Path:
    if folder := os.environ.get("YOLO_CUDA_CACHE"):
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yolo-cuda"


def locate_weights(weights: PathLike) -> Path:
    """The file that a path or an official name stands for. A file of that name comes before a download."""
    path = Path(weights)
    if path.is_file():
        return path
    if not isinstance(weights, str) or weights not in OFFICIAL_FILES:
        cause = "not a regular file" if path.exists() else "no such file"
        raise InputError(f"{path}: {cause}; weights are a file or one of {', '.join(OFFICIAL_FILES)}")
    official = OFFICIAL_FILES[weights]
    path = cache_folder() / official.filename
    if not path.exists():
        _download(official, path)
    elif not official.matches(path):
        raise InputError(f"{path}: {_mismatch(official, path)}; delete it to download it again")
    return path


def _mismatch(official: OfficialFile, path: Path) -> str:
    if (size := path.stat().st_size) != official.size:
        return f"expected {official.size} bytes, got {size}"
    return f"its SHA-256 is not {official.sha256}"


def _download(official: OfficialFile, path: Path) -> None:
    url = f"{(os.environ.get('YOLO_CUDA_WEIGHTS_URL') or DEFAULT_URL).rstrip('/')}/{official.filename}"
    advice = f"fetch it another way and save it as {path}"
    with replacing(path) as partial:
        try:
            _copy_from(url, partial, official)
        except (OSError, HTTPException, ValueError) as error:
            raise InputError(f"cannot download {url} ({getattr(error, 'reason', error)}); {advice}") from None
        if not official.matches(partial):
            raise InputError(f"{url} gave the wrong file ({_mismatch(official, partial)}); {advice}")


def _copy_from(url: str, path: Path, official: OfficialFile) -> None:
    """Unlike torch.hub's downloader, this gives up on a stalled server and stops at the known size."""
    from urllib.request import Request, urlopen

    from yolo_cuda.utils.progress import ProgressDisplay

    request = Request(url, headers={"User-Agent": "yolo-cuda"})
    with (
        urlopen(request, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        ProgressDisplay().bar() as update,
    ):
        while file.tell() <= official.size and (chunk := response.read(2**16)):
            file.write(chunk)
            update(f"downloading {official.filename}", file.tell() >> 20, official.size >> 20, "MiB")
