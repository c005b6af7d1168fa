"""The `detect` command."""

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.cli.terminal import print_error
from yolo_cuda.utils.errors import raise_error
from yolo_cuda.utils.files import output_folder, refuse_overwriting
from yolo_cuda.utils.signals import StopRequest
from yolo_cuda.utils.text import plain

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
    resize: options.Resize = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Where results go.", show_default="a new runs/detect folder")
    ] = None,
    json: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write all detections as a JSON list; - is stdout.")
    ] = None,
    txt: Annotated[
        bool, typer.Option("--txt", help="Write YOLO label files, and a dataset to correct and train on.")
    ] = False,
    pictures: Annotated[bool, typer.Option(help="Write annotated photos and videos.")] = True,
    batch: Annotated[int | None, typer.Option(min=1, help="Images in a batch.", show_default="auto")] = None,
    device: options.Device = None,
    precision: options.Precision = None,
) -> None:
    """Find objects in photos, videos or a camera's picture."""
    from yolo_cuda.cli.detect_report import Report
    from yolo_cuda.engine.detection.detector import Detector
    from yolo_cuda.engine.detection.json_list import JsonList, is_stdout
    from yolo_cuda.engine.detection.outputs import OutputFolder

    inputs, missing = _find_inputs(sources, skip=out or RUNS)
    if json and not is_stdout(json):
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
        resize=resize,
    )
    report, folder = Report(inputs, missing, to_stderr=json is not None and is_stdout(json)), None
    with StopRequest() as stop, ExitStack() as stack:
        outputs: list[Report | JsonList | OutputFolder] = [stack.enter_context(report)]
        if json:
            outputs.append(stack.enter_context(JsonList(json, report.not_written if pictures or txt else raise_error)))
        if pictures or txt:
            path = stack.enter_context(output_folder(out, RUNS / "detect"))
            outputs.append(folder := stack.enter_context(OutputFolder(path, inputs, pictures, txt, report.not_written)))
        for result in detector.stream(inputs, report.not_read):
            for output in reversed(outputs):  # the files first: printing fails when a pipe's reader has gone
                output.add(result)
            stop.check()

    report.say(f"{report.summary()} on {detector.device}")
    if folder and report.images:
        taken = f" ({folder.renamed} with a number added, as the name was taken)" if folder.renamed else ""
        report.say(f"{'the rest is ' * bool(report.write_errors)}saved in {plain(folder.folder)}{taken}")
        if folder.dataset:
            report.say(f"photos and labels to correct and train on are in {plain(folder.dataset)}")
    report.raise_failures()
    if stop.signal and not report.has_reached_last_camera():
        print("stopped early; what was found until then is kept", file=sys.stderr)
        raise typer.Exit(128 + stop.signal)


def _find_inputs(sources: list[str], skip: Path) -> tuple[list[Path | int], int]:
    """The inputs, and the number of sources that gave none. Those are named, and end the run if there is no other."""
    from yolo_cuda.engine.detection.files import find_inputs

    errors: list[Exception] = []
    inputs = find_inputs(sources, skip, errors.append)
    for error in errors:
        print_error(error)
    if not inputs:
        raise typer.Exit(1)
    return inputs, len(errors)
