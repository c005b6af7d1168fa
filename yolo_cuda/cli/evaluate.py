"""The `eval` command."""

from pathlib import Path
from typing import Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.cli.tables import print_metrics
from yolo_cuda.utils.text import plain


def evaluate(
    data: options.DataPaths,
    weights: options.Weights,
    cfg: options.Cfg = None,
    names: options.Names = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="Such as val, test or train.", show_default="unseen photos")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write charts, the worst photos and errors.")] = None,
    json: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the figures as a JSON object.")] = None,
    results: Annotated[Path | None, typer.Option(metavar="FILE", help="Write detections as COCO result JSON.")] = None,
    size: options.Size = None,
    resize: options.Resize = None,
    conf: options.Conf = 0.001,
    iou: options.Iou = 0.5,
    max_det: options.MaxDet = 300,
    batch: Annotated[int | None, typer.Option(min=1, help="Images in a batch.", show_default="auto")] = None,
    yolo_rows: options.YoloRows = None,
    skip_broken: options.SkipBroken = False,
    device: options.Device = None,
    precision: options.Precision = None,
) -> None:
    """Score a model with COCO's average precision, and with precision, recall and F1."""
    from yolo_cuda.engine.evaluation.scoring import evaluate

    metrics = evaluate(
        weights,
        data,
        split,
        size=options.parse_size(size),
        conf_thres=conf,
        iou_thres=iou,
        max_det=max_det,
        batch=batch,
        device=device,
        precision=precision,
        cfg=cfg,
        names=names,
        resize=resize,
        out=out,
        json_file=json,
        results_file=results,
        yolo_rows=yolo_rows,
        skip_broken=skip_broken,
    )
    print_metrics(metrics)
    if out is not None:
        print(f"charts and errors are in {plain(out)}")
