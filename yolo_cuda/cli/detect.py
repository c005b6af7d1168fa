"""The `detect` command."""

import os
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.cli.terminal import print_error
from yolo_cuda.utils.errors import InputError, raise_error
from yolo_cuda.utils.files import refuse_overwriting, unused_folder
from yolo_cuda.utils.text import plain

if TYPE_CHECKING:
    from rich.progress import Progress

    from yolo_cuda.engine.detection.result import Result

RUNS = Path("runs")


def detect(
    sources: Annotated[
        list[str], typer.Argument(metavar="SOURCE", help="Photos, videos, folders, globs or a camera's number.")
    ],
    weights: options.Weights,
    cfg: options.Cfg = None,
    names: options.Names = None,
    conf: options.Conf = 0.25,
    iou: options.Iou = 0.45,
    max_det: options.MaxDet = 300,
    classes: Annotated[
        list[str] | None, typer.Option("--class", metavar="NAME|N", help="Keep only this class. Can be repeated.")
    ] = None,
    agnostic: Annotated[bool, typer.Option("--agnostic", help="Let boxes of any class suppress each other.")] = False,
    size: options.Size = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where results go.", show_default="a new runs/detect folder")
    ] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write all detections as a JSON list.")] = None,
    txt: Annotated[bool, typer.Option("--txt", help="Write YOLO label files.")] = False,
    pictures: Annotated[bool, typer.Option(help="Write annotated photos and videos.")] = True,
    batch: Annotated[int | None, typer.Option(min=1, help="Images in a batch.", show_default="auto")] = None,
    device: options.Device = None,
    precision: options.Precision = None,
) -> None:
    """Find objects in photos, videos or a camera's picture."""
    from yolo_cuda.engine.detection.detector import Detector
    from yolo_cuda.engine.detection.files import find_inputs
    from yolo_cuda.engine.detection.outputs import OutputFolder, json_list

    _quiet_decoders()
    inputs = find_inputs(sources, out or RUNS, raise_error)
    if json:
        refuse_overwriting(json, [*(item for item in inputs if isinstance(item, Path)), weights, cfg, names])
    detector = Detector(
        weights,
        options.parse_size(size),
        conf,
        iou,
        device,
        max_det=max_det,
        classes=classes or None,
        agnostic=agnostic,
        precision=precision,
        batch_size=batch,
        cfg=cfg,
        names=names,
    )
    with ExitStack() as stack:
        listing = stack.enter_context(json_list(json)) if json else None
        folder = stack.enter_context(OutputFolder(out or unused_folder(RUNS / "detect"), inputs, pictures, txt))
        report = _Report(stack.enter_context(_progress_bar()), inputs)
        try:
            for result in detector.stream(inputs, report.failed):
                folder.add(result)
                if listing:
                    listing.add(result)
                report.add(result)
        except KeyboardInterrupt:  # the way to stop a camera, so all that was found is kept
            report.interrupted = True

    print(f"{report.summary()} on {detector.device}")
    if report.images and (pictures or txt):
        taken = f" ({folder.renamed} with a number added, as the name was taken)" if folder.renamed else ""
        print(f"saved in {plain(folder.folder)}{taken}")
    if report.failures:
        raise InputError(f"{report.failures} of {len(inputs)} inputs could not be read")
    if report.interrupted and not any(isinstance(item, int) for item in inputs):
        raise typer.Exit(130)


def _quiet_decoders() -> None:
    """Each failure already gets one line of ours, and photos have their own size limit."""
    import warnings

    import cv2

    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    if "OPENCV_LOG_LEVEL" not in os.environ:
        cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
    warnings.filterwarnings("ignore", module=r"PIL\.")


def _progress_bar() -> "Progress":
    import sys

    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True, soft_wrap=True, markup=False, emoji=False)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    # Lines pass above the bar only if they go to the terminal too, not when the user has piped them elsewhere.
    return Progress(
        *columns, console=console, transient=True, redirect_stdout=sys.stdout.isatty(), disable=not console.is_terminal
    )


class _Report:
    """Prints each photo's detections, and each video's totals."""

    def __init__(self, progress: "Progress", inputs: Iterable[Path | int]) -> None:
        self.images = self.detections = self.failures = 0
        self.interrupted = False
        self._progress, self._task = progress, progress.add_task("detecting", total=None)
        self._start = time.perf_counter()
        self._video: tuple[str, int] | None = None
        self._video_totals: Counter[str] = Counter()

    def add(self, result: "Result") -> None:
        self.images += 1
        self.detections += len(result)
        self._progress.advance(self._task)
        records = result.to_records()
        if not result.frame:
            self._end_video()
        if result.frame is not None:
            self._video = (plain(result.source_name), result.frame + 1)
            self._video_totals.update(record["name"] for record in records)
            return
        lines = [f"{plain(result.source_name)}: {_counted(len(result), 'object')}"]
        for record in records:
            box = " ".join(f"{side:5.0f}" for side in record["xyxy"])
            lines.append(f"  {plain(record['name']):<16} {record['score']:.2f} {box}")
        print("\n".join(lines))

    def failed(self, error: Exception) -> None:
        self.failures += 1
        self._progress.advance(self._task)
        print_error(error)

    def summary(self) -> str:
        self._end_video()
        seconds = time.perf_counter() - self._start
        return f"{_counted(self.detections, 'object')} in {_counted(self.images, 'image')}, {seconds:.2f} s"

    def _end_video(self) -> None:
        if self._video:
            name, frames = self._video
            totals = ", ".join(f"{count} {plain(name)}" for name, count in self._video_totals.most_common())
            print(f"{name}: {_counted(frames, 'frame')}, with {totals or 'no objects'}")
            self._video, self._video_totals = None, Counter()


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
