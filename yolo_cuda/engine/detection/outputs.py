"""Saves a stream of results as annotated photos and videos, YOLO label files and a dataset."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

from yolo_cuda.engine.detection.result import Result
from yolo_cuda.media.frames import is_picture
from yolo_cuda.media.photos import MARKABLE_SUFFIXES, WRITABLE_SUFFIXES, opens_everywhere
from yolo_cuda.utils.errors import OnError, raise_error
from yolo_cuda.utils.files import claim_free_name, write_error
from yolo_cuda.utils.threads import WORKERS, Background

if TYPE_CHECKING:
    from yolo_cuda.data.writers.yolo import YoloWriter
    from yolo_cuda.media.ffmpeg.writer import VideoWriter

_DATASET, _SPLIT = "dataset", "train"
_LOSSLESS_SUFFIXES = (".png", ".tif", ".tiff", ".ppm", ".pgm")


class OutputFolder:
    """A context that saves results under their sources' names. A name that is taken gets a number.

    A photo `a.jpg` gives `a.jpg` and `a.txt`. A video `b.avi` gives `b.mp4`, and `b/000000.txt` and so on. The pages
    of `c.tif` give `c/000000.tif` and `c/000000.txt`. With labels, `dataset/` gets each of them without boxes.

    Args:
        folder: Where all of it goes.
        sources: The files and cameras that results will come from, each source's in one run and in order.
        pictures: Whether to write annotated photos and videos.
        labels: Whether to write label files and the dataset.
        on_error: Gets the error of each file that cannot be written, possibly in another thread.
    """

    def __init__(
        self, folder: Path, sources: Sequence[Path | int], pictures: bool, labels: bool, on_error: OnError = raise_error
    ) -> None:
        self.folder, self._pictures, self._labels, self._on_error = folder, pictures, labels, on_error
        self.renamed = 0
        self.dataset: Path | None = None
        self._dataset_writer: YoloWriter | None = None
        self._names = _relative_names(sources)
        self._photo_jobs, self._video_jobs = Background(WORKERS), Background(1)
        self._stem: Path | None = None  # of the present source's outputs
        self._video: _AnnotatedVideo | None = None

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with ExitStack() as stack:
            stack.callback(self._photo_jobs.close)
            stack.callback(self._video_jobs.close)
            self._end_video(is_complete=error_type is None)

    def add(self, result: Result) -> None:
        """Writes the labels, and has threads draw and write the picture."""
        if not result.frame:
            self._start_source(result)
        if self._stem is None:
            return
        stem = self._stem if result.frame is None else self._stem / f"{result.frame:06}"
        if self._labels:
            _write_whole(Path(f"{stem}.txt"), lambda path: path.write_text(result.to_yolo()), self._label_guard)
        if self._dataset_writer:
            name = "_".join(stem.relative_to(self.folder).parts)
            self._photo_jobs.run(partial(self._add_to_dataset, result, name, self._dataset_guard))
        if self._video:
            self._video_jobs.run(partial(self._video.add, result))
        elif self._pictures:
            picture = Path(f"{stem}{_picture_suffix(result)}")
            self._photo_jobs.run(partial(_write_whole, picture, result.save, self._picture_guard))

    def _start_source(self, first: Result) -> None:
        assert first.source is not None
        self._end_video(is_complete=True)
        self._label_guard, self._picture_guard, self._dataset_guard = (_Guard(self._on_error) for _ in range(3))
        if self._labels and not self.dataset:
            self._start_dataset(first.names)
        name, is_photo, is_video = self._names[first.source], first.frame is None, first.time is not None
        endings = set()
        if self._pictures:
            endings.add(_picture_suffix(first) if is_photo or is_video else "/")
        if self._labels:
            endings.add(".txt" if is_photo else "/")
        wanted, self._stem = self.folder / name.parent / name.stem, None
        with _Guard(self._on_error).writing(self.folder / name):
            self._stem = claim_free_name(wanted, *sorted(endings))
            self.renamed += self._stem != wanted
            if self._pictures and is_video:
                self._video = _AnnotatedVideo(Path(f"{self._stem}.mp4"), self._picture_guard)

    def _start_dataset(self, class_names: Sequence[str]) -> None:
        """Always in a new folder: one that is there may have been corrected since."""
        from yolo_cuda.data.writers.yolo import YoloWriter

        self.dataset = self.folder / _DATASET
        with _Guard(self._on_error).writing(self.dataset):
            if any(name.parent.parts[:1] == (_DATASET,) for name in self._names.values()):
                self.dataset.mkdir(exist_ok=True)  # the pictures of a mirrored folder go there
            self.dataset = claim_free_name(self.dataset, "/")
            self._dataset_writer = YoloWriter(self.dataset, class_names, [_SPLIT])

    def _add_to_dataset(self, result: Result, stem: str, guard: "_Guard") -> None:
        assert self.dataset and self._dataset_writer
        source = Path(str(result.source))
        with guard.writing(self.dataset / stem):
            is_copied = result.frame is None and opens_everywhere(source)
            suffix = source.suffix if is_copied else ".png" if source.suffix.lower() in _LOSSLESS_SUFFIXES else ".jpg"
            photo = source if is_copied else result.image
            self._dataset_writer.add(_SPLIT, stem + suffix, photo, result.size, result.boxes, result.labels)

    def _end_video(self, is_complete: bool) -> None:
        if video := self._video:
            self._video = None
            self._video_jobs.run(partial(video.close, is_complete))


class _Guard:
    """Reports the first fault in one output of one source, so that a full disk costs a line, not a line a frame."""

    def __init__(self, on_error: OnError) -> None:
        self._on_error, self.has_failed = on_error, False

    @contextmanager
    def writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # besides the system's errors, each encoder has its own for a size that it refuses
            if not self.has_failed:
                self.has_failed = True
                self._on_error(write_error(path, error))


class _AnnotatedVideo:
    """Stops at its first fault, and keeps what it has written until then."""

    def __init__(self, path: Path, guard: _Guard) -> None:
        self._path, self._guard = path, guard
        self._writer: VideoWriter | None = None

    def add(self, result: Result) -> None:
        assert result.time is not None
        assert result.duration is not None
        if not self._guard.has_failed:
            with self._guard.writing(self._path):
                self._writer = self._writer or self._open(result.source, result.size, 1 / result.duration)
                self._writer.write(result.plot(), result.time, result.duration)

    def close(self, is_complete: bool) -> None:
        if self._writer:
            with self._guard.writing(self._path):
                self._writer.close(is_complete and not self._guard.has_failed)
        with suppress(OSError):
            if not self._path.stat().st_size:
                self._path.unlink()

    def _open(self, source: Path | int | None, size: tuple[int, int], fps: float) -> "VideoWriter":
        from yolo_cuda.media.ffmpeg.writer import VideoWriter

        sound_from = source if isinstance(source, Path) and not is_picture(source) else None
        return VideoWriter(self._path, size, fps, sound_from)


def _write_whole(path: Path, write: Callable[[Path], object], guard: _Guard) -> None:
    """A file that fails is removed: an empty label file would say that there is nothing in the photo."""
    with guard.writing(path):
        try:
            write(path)
        except Exception:
            with suppress(OSError):
                path.unlink()
            raise


def _picture_suffix(result: Result) -> str:
    """A photo keeps its format if that can be written and marked as a drawing."""
    if result.time is not None:
        return ".mp4"
    suffix = Path(str(result.source)).suffix
    if suffix.lower() in MARKABLE_SUFFIXES:
        return suffix
    return ".png" if suffix.lower() in WRITABLE_SUFFIXES else ".jpg"


def _relative_names(sources: Sequence[Path | int]) -> dict[Path | int, Path]:
    """Bare file names if no two are alike, else the paths below the folder that holds them all."""
    names: dict[Path | int, Path] = {item: Path(f"camera{item}") for item in sources if isinstance(item, int)}
    files = [item for item in sources if isinstance(item, Path)]
    if len({path.stem.casefold() for path in files}) == len(files):
        return names | {path: Path(path.name) for path in files}
    folders = {folder: folder.resolve() for folder in {path.parent for path in files}}
    root = os.path.commonpath(list(folders.values()))
    return names | {path: folders[path.parent].relative_to(root) / path.name for path in files}
