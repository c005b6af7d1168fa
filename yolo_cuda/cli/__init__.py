"""The `yolo-cuda` command. Commands import the engine when they run, so that `--help` does not wait for torch."""

import io
import sys
from collections.abc import Sequence

import typer

from yolo_cuda import __version__
from yolo_cuda.cli import datasets, detect, diagnostics, evaluate, export, train
from yolo_cuda.cli.terminal import print_error, warnings_as_lines
from yolo_cuda.utils.errors import InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command("demo")(diagnostics.demo)
app.command("detect")(detect.detect)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("anchors")(datasets.anchors)
app.command("check")(datasets.check)
app.command("convert")(datasets.convert)
app.command("export")(export.export)
app.command("info")(diagnostics.info)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"yolo-cuda {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """YOLOv3 for PyTorch on hand-written CUDA kernels."""


def main(args: Sequence[str] | None = None) -> None:
    """Always ends with `SystemExit`. A fault in the user's input is one line on stderr and status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings_as_lines():
            app(args, prog_name="yolo-cuda")
    except (InputError, OSError) as error:
        print_error(error)
        sys.exit(1)
