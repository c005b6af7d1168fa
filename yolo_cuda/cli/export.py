"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.utils.files import refuse_overwriting
from yolo_cuda.utils.text import plain

_DATA_HELP = "A dataset to calibrate int8 on, and to print AP and time on, before and after. May be repeated."


def export(
    weights: options.Weights,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ends in .onnx, .weights or .safetensors.")],
    cfg: options.Cfg = None,
    names: options.Names = None,
    size: options.Size = None,
    resize: options.Resize = None,
    precision: Annotated[
        str, typer.Option(metavar="float32|float16|int8", help="Of the ONNX graph. int8 needs --data.")
    ] = "float32",
    data: Annotated[list[Path] | None, typer.Option("--data", metavar="DATA", help=_DATA_HELP)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="End the ONNX graph in raw heads, not detections.")] = False,
    no_nms: Annotated[bool, typer.Option("--no-nms", help="End it in decoded rows, as for OpenCV 4.")] = False,
    conf: options.Conf = 0.25,
    iou: options.Iou = 0.45,
    max_det: options.MaxDet = 300,
    yolo_rows: options.YoloRows = None,
    skip_broken: options.SkipBroken = False,
    device: Annotated[str, typer.Option("--device", metavar="DEVICE", help="Where --data is scored.")] = "cpu",
) -> None:
    """Write a model as ONNX, Darknet files or a checkpoint. --conf, --iou and --max-det go into an ONNX graph."""
    from yolo_cuda.engine.export import export
    from yolo_cuda.weights import load

    refuse_overwriting(out, [weights, cfg, names])
    files = export(
        load(weights, cfg, names=names),
        out,
        options.parse_size(size),
        raw,
        conf,
        iou,
        max_det,
        nms=not no_nms,
        precision=precision,
        resize=resize,
        data=data or None,
        device=device,
        yolo_rows=yolo_rows,
        skip_broken=skip_broken,
    )
    for path in files:
        print(f"wrote {plain(path)} ({path.stat().st_size:,} bytes)")
