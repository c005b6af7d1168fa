"""The `export` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.utils.files import refuse_overwriting
from yolo_cuda.utils.text import plain

if TYPE_CHECKING:
    pass


def export(
    weights: options.Weights,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ends in .onnx, .weights or .safetensors.")],
    cfg: options.Cfg = None,
    names: options.Names = None,
    size: options.Size = None,
    raw: Annotated[bool, typer.Option("--raw", help="End the ONNX graph in raw heads, not detections.")] = False,
    conf: options.Conf = 0.25,
    iou: options.Iou = 0.45,
    max_det: options.MaxDet = 300,
    device: Annotated[str | None, typer.Option(hidden=True)] = None,  # accepted as elsewhere; nothing is run
) -> None:
    """Write a model as ONNX, Darknet files or a checkpoint. --conf, --iou and --max-det go into an ONNX graph."""
    from yolo_cuda.engine import export as exporter
    from yolo_cuda.weights import load

    refuse_overwriting(out, [weights, cfg, names])
    model = load(weights, cfg, names=names)
    for path in exporter.export(model, out, options.parse_size(size), raw, conf, iou, max_det):
        print(f"wrote {plain(path)} ({path.stat().st_size:,} bytes)")
