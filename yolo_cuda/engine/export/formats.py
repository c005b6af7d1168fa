"""Writes a model for other programs, in the format that the file's ending names."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from yolo_cuda import __version__
from yolo_cuda.common.checks import check_thresholds
from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.data.dataset import Paths
from yolo_cuda.engine.detection.head_source import ModelInfo
from yolo_cuda.engine.detection.onnx_runtime import import_onnxruntime
from yolo_cuda.engine.detection.selection import MAX_DET_RANGE
from yolo_cuda.engine.detection.torch_heads import describe_model
from yolo_cuda.engine.export.trial import Trial, print_comparison
from yolo_cuda.models import Network
from yolo_cuda.models.architecture import Size, as_resize
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, refuse_overwriting, replacing
from yolo_cuda.weights import load, save

SUFFIXES = (".onnx", ".weights", ".safetensors")
PRECISIONS = ("float32", "float16", "int8")


def export(
    model: nn.Module | PathLike,
    path: PathLike,
    size: Size | None = None,
    raw: bool = False,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    max_det: int = 300,
    *,
    nms: bool = True,
    precision: str | torch.dtype = "float32",
    resize: str | None = None,
    spec: HeadSpec | None = None,
    names: Sequence[str] | None = None,
    data: Paths | None = None,
    device: str | torch.device = "cpu",
    yolo_rows: str | None = None,
    skip_broken: bool = False,
    quiet: bool = False,
) -> list[Path]:
    """Writes a model as ONNX, as Darknet's files or as a checkpoint. The model itself is not changed.

    Args:
        model: A network, the weights of one as for `load`, or for ONNX a module of your own that returns raw heads.
        path: Ends in `.onnx`, `.weights` or `.safetensors`.
        size: The input size, N or (H, W), in place of the model's own.
        raw: Ends an ONNX graph in the raw heads, not in detections.
        conf_thres: An ONNX graph keeps the detections that score above this.
        iou_thres: It drops a box that overlaps a better one by more than this.
        max_det: The most detections that it gives for one image.
        nms: False ends an ONNX graph in the rows of `decode`, for runtimes that lack the operator for NMS.
        precision: Of an ONNX graph's convolutions: "float32", "float16" or "int8", which needs `data`.
        resize: "letterbox" or "stretch", in place of the model's own way to fit photos to its input.
        spec: What the heads of a module of your own mean.
        names: The classes of a module of your own.
        data: A dataset's path, or several. int8 is calibrated on its training photos. The model and the export are
            both scored on it as by `evaluate`, and their AP and time are printed.
        device: Where they are scored.
        yolo_rows: As for `Dataset`.
        skip_broken: Names and leaves out the broken photos of `data`, rather than raising InputError.
        quiet: Prints nothing, and so scores nothing.

    Returns:
        The files that hold the export.
    """
    path, precision = Path(path), str(precision).removeprefix("torch.")
    is_onnx = path.suffix.lower() == ".onnx"
    _check_choices(path, raw, nms, precision, data)
    check_thresholds(conf_thres, iou_thres, max_det, MAX_DET_RANGE)
    refuse_overwriting(path, [] if isinstance(model, nn.Module) else [model])
    model = model if isinstance(model, nn.Module) else load(model)
    if not is_onnx and not isinstance(model, Network):
        raise InputError(f"{path}: only a yolo_cuda network fits this format; export a {type(model).__name__} as .onnx")
    info = describe_model(model, spec, names, size)
    info = info if resize is None else replace(info, resize=as_resize(resize))

    trial = None if data is None else Trial(data, info, device, yolo_rows, skip_broken, quiet)
    if trial and is_onnx:
        import_onnxruntime("calibrating or scoring an .onnx file")
    images = trial.calibration_images() if trial and precision == "int8" else []
    before = trial.score(model, spec=spec, names=names) if trial and not quiet else None
    if is_onnx:
        files = [
            _write_onnx(model, info, path, precision, images, raw, (conf_thres, iou_thres, max_det) if nms else None)
        ]
    else:
        files = save(_as_described(model, info), path)
    if trial and before:
        print_comparison({"the model, in PyTorch": before, f"{path.name}, {precision}": trial.score(path)})
    return files


def _check_choices(path: Path, raw: bool, nms: bool, precision: str, data: Paths | None) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise InputError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    if precision not in PRECISIONS:
        raise InputError(f"precision must be one of {', '.join(PRECISIONS)}, got {precision!r}")
    for choice, is_made in {"raw heads": raw, "rows without NMS": not nms, precision: precision != "float32"}.items():
        if is_made and path.suffix.lower() != ".onnx":
            raise InputError(f"{path}: the choice of {choice} is for .onnx files only")
    if raw and not nms:
        raise InputError("a graph ends either in raw heads (--raw) or in decoded rows (--no-nms); choose one")
    if precision == "int8" and data is None:
        raise InputError("int8 is calibrated on training photos, so it needs a dataset (--data)")


def _as_described(model: nn.Module, info: ModelInfo) -> Network:
    """A network on the same tensors, with the size and resize mode of `info`."""
    assert isinstance(model, Network)
    architecture = model.architecture.adapted(size=info.input_size, resize=info.resize)
    twin = Network.from_state(architecture, model.state_dict(), model.names)
    twin.metadata = dict(info.metadata)
    return twin


def _write_onnx(
    model: nn.Module,
    info: ModelInfo,
    path: Path,
    precision: str,
    calibration_images: Sequence[np.ndarray],
    raw: bool,
    thresholds: tuple[float, float, int] | None,
) -> Path:
    import onnx

    from yolo_cuda.engine.detection.onnx_file import metadata_entries
    from yolo_cuda.engine.export.onnx_detections import end_in_detections, end_in_rows
    from yolo_cuda.engine.export.onnx_network import trace_network

    entries = metadata_entries(info, precision)
    graph = trace_network(model, info, torch.float16 if precision == "float16" else torch.float32)
    if precision == "int8":
        from yolo_cuda.engine.export.quantization import quantize  # it imports ONNX Runtime, which is optional

        graph = quantize(graph, calibration_images)
    if thresholds is None:
        end_in_rows(graph, info)
    elif not raw:
        if info.diou_beta is not None:
            warnings.warn(
                f"{path}: ONNX has no DIoU NMS, so this graph compares plain IoU and drops more overlapping boxes than "
                "the model's nms_kind asks for; yolo-cuda runs the file with DIoU, and --no-nms leaves NMS to you",
                stacklevel=3,
            )
        end_in_detections(graph, info, *thresholds)
    graph.model.producer_name, graph.model.producer_version = "yolo-cuda", __version__
    onnx.helper.set_model_props(graph.model, entries)
    with replacing(path) as partial:
        partial.write_bytes(graph.model.SerializeToString())
    return path
