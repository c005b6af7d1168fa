"""The `train` command."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from yolo_cuda.cli import options
from yolo_cuda.cli.malloc import keeping_freed_memory
from yolo_cuda.cli.tables import print_metrics
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.utils.text import plain


def _setting(name: str, text: str, shown: str | None = None, metavar: str | None = None) -> Any:
    """An option that is None unless given, so that --resume can tell."""
    flag = f"--{name.replace('_', '-')}"
    return typer.Option(flag, help=text, metavar=metavar, show_default=shown or str(getattr(Settings, name)))


def train(
    data: options.DataPaths,
    model: Annotated[
        str | None, _setting("model", options.MODEL_HELP, "that of --weights, or yolov3", "NAME|FILE")
    ] = None,
    weights: Annotated[
        str | None, _setting("weights", "Weights or a backbone to start from.", "random", "FILE|NAME")
    ] = None,
    epochs: Annotated[int | None, _setting("epochs", "Passes over the training photos.")] = None,
    batch: Annotated[
        int | None, _setting("batch", "Photos in a batch, over all processes.", "16, or 8 in a short run")
    ] = None,
    size: options.Size = None,
    resize: options.Resize = None,
    out: Annotated[Path | None, options.out_option("train")] = None,
    resume: Annotated[bool, typer.Option("--resume", help="Continue the run in --out, or the latest.")] = False,
    lr: Annotated[float | None, _setting("lr", "Peak learning rate of new layers.", "from the run's length")] = None,
    weight_decay: Annotated[float | None, _setting("weight_decay", "On convolution kernels, as in AdamW.")] = None,
    accumulate: Annotated[int | None, _setting("accumulate", "Batches in one optimiser step.")] = None,
    freeze: Annotated[int | None, _setting("freeze", "Keep this many first layers as --weights has them.")] = None,
    anchors: Annotated[
        str | None, _setting("anchors", "Refit them if poor, never, or always.", None, "auto|keep|fit")
    ] = None,
    multi_scale: Annotated[bool, typer.Option("--multi-scale", help="Vary the input size.")] = False,
    mosaic: Annotated[float | None, _setting("mosaic", "Share of images made from four photos.")] = None,
    scale: Annotated[float | None, _setting("scale", "Zoom in or out by up to 1 + this.")] = None,
    aspect: Annotated[float | None, _setting("aspect", "Stretch by up to 1 + this.")] = None,
    shift: Annotated[float | None, _setting("shift", "Shift by up to this share of the image.")] = None,
    flip: Annotated[
        float | None, _setting("flip", "Chance of a flip left to right.", "0.5, or 0 for a cfg with flip=0")
    ] = None,
    flip_vertical: Annotated[float | None, _setting("flip_vertical", "Chance of a flip upside down.")] = None,
    hue: Annotated[float | None, _setting("hue", "Turn hue by up to this share of the circle.")] = None,
    saturation: Annotated[float | None, _setting("saturation", "Scale saturation by up to 1 + this.")] = None,
    value: Annotated[float | None, _setting("value", "Scale brightness by up to 1 + this.")] = None,
    val_every: Annotated[int | None, _setting("val_every", "Epochs between validations.")] = None,
    seed: Annotated[int | None, _setting("seed", "Settles the first weights, order and augmentation.")] = None,
    yolo_rows: options.YoloRows = None,
    skip_broken: options.SkipBroken = False,
    device: options.Device = None,
    precision: options.Precision = None,
    workers: Annotated[int | None, _setting("workers", "Decoding threads.", "one a core, up to 16")] = None,
    cache_gb: Annotated[float | None, _setting("cache_gb", "Memory for decoded photos, in each process.")] = None,
) -> None:
    """Train a detector on datasets as they lie on disk."""
    flags = {name: given for name, given in locals().items() if given is not None and given is not False}
    flags["size"] = options.parse_size(size)
    from yolo_cuda.engine.training.run import train
    from yolo_cuda.utils.device import choose_device

    with keeping_freed_memory() if choose_device(device).type == "cpu" else nullcontext():
        result = train(**flags)
    if result:
        print_metrics(result.metrics)
        print(f"saved {plain(result.best)}")
        # A path that begins with a dash would be read as an option.
        photo, best = (
            str(path.absolute() if str(path)[0] == "-" else path) for path in (result.val_photos[0], result.best)
        )
        command = ["yolo-cuda", "detect", photo, "--weights", best, "--conf", f"{result.metrics['best_conf']:g}"]
        print(f"try it: {plain(shlex.join(command))}")
