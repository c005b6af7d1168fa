"""Saves a stream of results as annotated photos and videos, YOLO label files and JSON."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path
from typing import Self, TextIO

from yolo_cuda.engine.detection.result import Result
from yolo_cuda.media.images import is_photo
from yolo_cuda.media.video import DEFAULT_FPS, VideoWriter
from yolo_cuda.utils.files import replacing
from yolo_cuda.utils.threads import WORKERS, Background


class OutputFolder:
    """Saves results under their sources' names. It never replaces a file: a name that is taken gets a number.

    A photo `a.jpg` gives `a.jpg` and `a.txt`. A video `b.avi` gives `b.mp4`, and `b/000000.txt` and so on.
    """

    def __init__(self, folder: Path, sources: Sequence[Path | int], pictures: bool, labels: bool) -> None:
        self.folder, self._pictures, self._labels = folder, pictures, labels
        self.renamed = 0
        self._names = _relative_names(sources)
        self._taken: set[str] = set()
        self._photo_jobs, self._video_jobs = Background(WORKERS), Background(1)
        self._video: VideoWriter | None = None
        self._frame_labels = folder

    def __enter__(self) -> Self:
        if self._pictures or self._labels:
            self.folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, *_: object) -> None:
        with ExitStack() as stack:
            stack.callback(self._photo_jobs.close)
            if self._video:
                stack.callback(self._video.close)
            stack.callback(self._video_jobs.close)

    def add(self, result: Result) -> None:
        if not (self._pictures or self._labels):
            return
        assert result.source is not None
        name = self._names[result.source]
        if result.frame is None:
            picture, label_file = self._claim(name, name.suffix if is_photo(name) else ".jpg", ".txt")
            if self._pictures:
                self._photo_jobs.run(partial(result.save, picture))
        else:
            if result.frame == 0:
                self._start_video(result, name)
            if video := self._video:
                self._video_jobs.run(lambda: video.write(result.plot()))
            label_file = self._frame_labels / f"{result.frame:06}.txt"
        if self._labels:
            label_file.parent.mkdir(parents=True, exist_ok=True)
            label_file.write_text(result.to_yolo())

    def _start_video(self, first: Result, name: Path) -> None:
        path, self._frame_labels = self._claim(name, ".mp4", "")
        if self._video:
            self._video_jobs.run(self._video.close)
        self._video = VideoWriter(path, first.fps or DEFAULT_FPS, first.size) if self._pictures else None

    def _claim(self, name: Path, picture_suffix: str, label_suffix: str) -> list[Path]:
        """Free paths for a source's picture and labels. Case is ignored, as some file systems do."""
        for number in count(1):
            stem = name.stem if number == 1 else f"{name.stem}-{number}"
            paths = [self.folder / name.parent / (stem + suffix) for suffix in (picture_suffix, label_suffix)]
            needed = [path for path, wanted in zip(paths, (self._pictures, self._labels), strict=True) if wanted]
            if not any(str(path).casefold() in self._taken or os.path.lexists(path) for path in needed):
                break
        self.renamed += number > 1
        self._taken.update(str(path).casefold() for path in needed)
        return paths


def _relative_names(sources: Sequence[Path | int]) -> dict[Path | int, Path]:
    """Bare file names if no two are alike, else the paths below the folder that holds them all."""
    names: dict[Path | int, Path] = {item: Path(f"camera{item}") for item in sources if isinstance(item, int)}
    files = {item: item.parent.resolve() / item.name for item in sources if isinstance(item, Path)}
    if len({path.stem.casefold() for path in files}) == len(files):
        return names | {path: Path(path.name) for path in files}
    root = os.path.commonpath([path.parent for path in files.values()])
    return names | {path: absolute.relative_to(root) for path, absolute in files.items()}


class JsonList:
    """A JSON list of detections, written one to a line as they come."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._separator = file, "\n"

    def add(self, result: Result) -> None:
        for record in result.to_records():
            self._file.write(self._separator + json.dumps(record))
            self._separator = ",\n"


@contextmanager
def json_list(path: Path) -> Iterator[JsonList]:
    with replacing(path) as partial_path, partial_path.open("w") as file:
        file.write("[")
        yield JsonList(file)
        file.write("\n]\n")
