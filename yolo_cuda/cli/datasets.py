"""The commands that need only a dataset: `check`, `anchors` and `convert`."""

from pathlib import Path
from typing import Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.cli.survey import print_counts, print_survey
from yolo_cuda.reports.tables import print_table
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import output_folder
from yolo_cuda.utils.text import plain


def check(
    data: options.DataPaths,
    out: Annotated[Path | None, options.out_option("check")] = None,
    yolo_rows: options.YoloRows = None,
) -> None:
    """List what comes from where and every broken photo and label, and draw samples with their boxes."""
    from yolo_cuda.engine.diagnostics.survey import check_dataset

    with output_folder(out, Path("runs", "check")) as folder:
        survey = check_dataset(data, folder, yolo_rows)
    print_survey(survey)
    if survey.errors:
        advice = ", or leave their photos out with --skip-broken" if survey.for_training else ""
        raise InputError(f"{', '.join(map(str, data))}: correct the errors above{advice}")


def anchors(
    data: options.DataPaths,
    model: Annotated[str, typer.Option(metavar="NAME|FILE", help=f"To compare with: {options.MODEL_HELP}")] = "yolov3",
    size: options.Size = None,
    count: Annotated[
        int | None, typer.Option("--count", "-k", min=1, help="Anchors.", show_default="the model's")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Settles the first guesses.")] = 0,
    yolo_rows: options.YoloRows = None,
) -> None:
    """Fit anchors to a dataset's boxes, by k-means with distance 1 - IoU."""
    from yolo_cuda.engine.diagnostics.survey import advise_anchors

    advice = advise_anchors(data, model, options.parse_size(size), count, seed, yolo_rows)
    print(f"{advice.boxes:,} training boxes at {advice.size[0]}x{advice.size[1]}")
    print("anchors = " + ",  ".join(f"{width},{height}" for width, height in advice.anchors))
    rows = [("fitted", *advice.fitted), (model, *advice.current)]
    print_table(("anchors", "mean IoU", "recall at IoU 0.5"), rows)


def convert(
    data: options.DataPaths,
    to: Annotated[str, typer.Option(metavar="yolo|voc|coco", help="The format to write.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
    yolo_rows: options.YoloRows = None,
    skip_broken: options.SkipBroken = False,
) -> None:
    """Write datasets of any formats as one dataset, with copies of the photos."""
    from yolo_cuda.engine.conversion.convert import convert

    print_counts("written", convert(data, to.lower(), out, yolo_rows, skip_broken))
    print(f"saved {plain(out)}")
