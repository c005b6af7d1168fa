"""The commands that need only a dataset: `check` and `anchors`."""

from pathlib import Path
from typing import Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.cli.tables import print_survey, print_table
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import unused_folder


def check(data: options.Data, out: Annotated[Path | None, options.out_option("check")] = None) -> None:
    """List every broken photo and label, and draw samples with their boxes."""
    from yolo_cuda.engine.diagnostics.survey import check_dataset

    survey = check_dataset(data, out or unused_folder(Path("runs", "check")))
    print_survey(survey)
    if survey.errors:
        raise InputError(f"{data}: correct the errors above, or train with --skip-broken")


def anchors(
    data: options.Data,
    model: Annotated[str, typer.Option(metavar="NAME|FILE", help=f"To compare with: {options.MODEL_HELP}")] = "yolov3",
    size: options.Size = None,
    count: Annotated[
        int | None, typer.Option("--count", "-k", min=1, help="Anchors.", show_default="the model's")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Settles the first guesses.")] = 0,
) -> None:
    """Fit anchors to a dataset's boxes, by k-means with distance 1 - IoU."""
    from yolo_cuda.engine.diagnostics.survey import advise_anchors

    advice = advise_anchors(data, model, options.parse_size(size), count, seed)
    print(f"{advice.boxes:,} training boxes at {advice.size[0]}x{advice.size[1]}")
    print("anchors = " + ",  ".join(f"{width},{height}" for width, height in advice.anchors))
    rows = [("fitted", *advice.fitted), (model, *advice.current)]
    print_table(("anchors", "mean IoU", "recall at IoU 0.5"), rows)
