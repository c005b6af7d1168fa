"""The `demo` and `info` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from yolo_cuda.cli import options
from yolo_cuda.cli.tables import print_metrics, print_table
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import output_folder
from yolo_cuda.utils.text import plain

if TYPE_CHECKING:
    from yolo_cuda.models import Network

_DEMO_BATCH, _DEMO_SIDE = 4, 416


def demo(out: Annotated[Path | None, options.out_option("demo")] = None, device: options.Device = None) -> None:
    """Check and time the kernels, then train a small model on generated shapes. Needs no download."""
    from yolo_cuda.engine.diagnostics.demo import train_on_shapes
    from yolo_cuda.engine.diagnostics.self_check import check_kernels, time_kernels
    from yolo_cuda.utils.device import choose_device

    chosen = choose_device(device)
    print(f"Kernels against the pure-PyTorch reference on {chosen}, for {_DEMO_BATCH} images of {_DEMO_SIDE} pixels")
    if faults := [f"{name} {fault}" for name, fault in check_kernels(chosen, _DEMO_BATCH, _DEMO_SIDE) if fault]:
        raise InputError(f"{'; '.join(faults)}; please report this with the output of `yolo-cuda info`")
    times = time_kernels(chosen, _DEMO_BATCH, _DEMO_SIDE)
    rows = [(name, "yes", ours, theirs, f"{theirs / ours:.1f}x") for name, (ours, theirs) in times.items()]
    print_table(("operation", "agrees", "kernel ms", "reference ms", "speed-up"), rows)
    print(flush=True)
    with output_folder(out, Path("runs", "demo")) as folder:
        result = train_on_shapes(folder, chosen)
    print_metrics(result.metrics)
    print(f"saved {plain(result.best)}\nsee its detections in {plain(result.out / 'predictions.jpg')}")


def info(
    weights: Annotated[str | None, typer.Option(metavar="FILE|NAME", help="Also list this model's layers.")] = None,
    cfg: options.Cfg = None,
    size: options.Size = None,
    tensorboard: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the model's graph for TensorBoard.")
    ] = None,
    device: Annotated[str | None, typer.Option(metavar="DEVICE", help="Try the kernels on this device only.")] = None,
) -> None:
    """Show what was built and whether the kernels run here. With --weights or --cfg, list the model's layers."""
    from yolo_cuda.engine.diagnostics.info import write_graph
    from yolo_cuda.weights import build, load

    model = load(weights, cfg) if weights else build(cfg) if cfg else None
    if model is None and (tensorboard or size):
        raise InputError("--tensorboard and --size need a model: give --weights or --cfg")
    if model and (wanted := options.parse_size(size)):
        model.input_size = wanted
    healthy = _print_installation(device)
    if model:
        _print_layers(model)
    if model and tensorboard:
        write_graph(model, tensorboard)
        print(f"wrote the graph; see it with: tensorboard --logdir {plain(tensorboard)}")
    if not healthy:
        raise typer.Exit(1)


def _print_installation(only: str | None) -> bool:
    from yolo_cuda.engine.diagnostics.info import devices, installation
    from yolo_cuda.engine.diagnostics.self_check import check_kernels
    from yolo_cuda.utils.device import choose_device

    for name, fact in installation().items():
        print(f"{name:<11} {fact}", flush=True)  # before a kernel can crash
    found, healthy = devices(), True
    for device in map(choose_device, [only] if only else found):
        faults = [check for check in check_kernels(device) if check.fault]
        verdict = "some kernels fail:" if faults else "kernels run and match the reference"
        print(f"{device!s:<11} {found[str(device)]}; {verdict}", flush=True)
        for name, fault in faults:
            print(f"{'':<11} {name}: {fault}")
        healthy &= not faults
    if len(found) == 1:
        print(f"{'cuda':<11} PyTorch finds no GPU, so the CUDA kernels do not run here")
    return healthy


def _print_layers(model: "Network") -> None:
    from yolo_cuda.engine.diagnostics.info import layer_rows

    rows = layer_rows(model.architecture)
    width = max(len(row.settings) for row in rows)
    print(f"\n{'#':>4}  {'layer':<13} {'':<{width}} {'output':>13} {'parameters':>12} {'MFLOPs':>9}")
    for row in rows:
        cost = f" {row.parameters:>12,} {row.flops / 1e6:>9,.1f}" if row.parameters else ""
        print(f"{row.number:>4}  {row.kind:<13} {row.settings:<{width}} {row.output:>13}{cost}")
    size, flops = "x".join(map(str, model.input_size)), sum(row.flops for row in rows)
    print(f"\n{model.architecture.num_parameters:,} parameters, {flops / 1e9:.2f} GFLOPs at {size}")
    print(f"{len(model.names)} classes: {plain(', '.join(model.names[:100]))}{', ...' * (len(model.names) > 100)}")
