"""Options that several commands share."""

import re
from pathlib import Path
from typing import Annotated, Any

import typer

from yolo_cuda.utils.errors import InputError

WEIGHTS_HELP = "A .safetensors or Darknet .weights file, or yolov3, yolov3-tiny or yolov3-spp to download."

Weights = Annotated[str, typer.Option("--weights", metavar="FILE|NAME", help=WEIGHTS_HELP)]
Cfg = Annotated[
    str | None,
    typer.Option("--cfg", metavar="FILE|NAME", help="The network of Darknet weights: a .cfg, or yolov3, tiny or spp."),
]
Names = Annotated[str | None, typer.Option("--names", metavar="FILE", help="Class names, one on each line.")]
Size = Annotated[
    str | None, typer.Option("--size", metavar="N|HxW", help="Input size in pixels.", show_default="the model's")
]
Resize = Annotated[
    str | None,
    typer.Option(
        "--resize",
        metavar="letterbox|stretch",
        help="How photos are brought to the input size.",
        show_default="the model's",
    ),
]
Device = Annotated[
    str | None,
    typer.Option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.", show_default="the GPU if there is one"),
]
Precision = Annotated[
    str | None, typer.Option("--precision", metavar="DTYPE", help="float32, float16 or bfloat16.", show_default="auto")
]
Conf = Annotated[float, typer.Option("--conf", min=0, max=1, help="Keep detections that score above this.")]
Iou = Annotated[float, typer.Option("--iou", min=0, max=1, help="Drop boxes that overlap a better one by more.")]
MaxDet = Annotated[int, typer.Option("--max-det", min=1, help="The most detections in one image.")]

DATA_HELP = "Datasets to use as one: folders, or data.yaml, Darknet .data, COCO .json, CVAT .xml or list files."
MODEL_HELP = "yolov3, tiny, spp or a .cfg file."

Data = Annotated[Path, typer.Argument(metavar="DATA", help=DATA_HELP)]
DataPaths = Annotated[list[Path], typer.Argument(metavar="DATA...", help=DATA_HELP)]
YoloRows = Annotated[
    str | None,
    typer.Option(
        "--yolo-rows",
        metavar="box|polygon",
        help="What YOLO rows of more than five values are: a box and further columns, or a polygon.",
        show_default="told from the dataset",
    ),
]
SkipBroken = Annotated[bool, typer.Option("--skip-broken", help="Name and leave out broken photos, and go on.")]


def out_option(command: str) -> Any:
    return typer.Option(metavar="DIR", help="Where results go.", show_default=f"a new runs/{command} folder")


def parse_size(text: str | None) -> int | tuple[int, int] | None:
    """Reads `N` as a number, and `HxW` as (H, W)."""
    if text is None:
        return None
    if not (match := re.fullmatch(r"(\d{1,9})(?:\s*[xX×]\s*(\d{1,9}))?", text.strip())):
        raise InputError(f"--size must be N or HxW, such as 416 or 320x608, got {text!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])
