"""Writes a model for other programs, in the format that the file's ending names."""

import json
from dataclasses import asdict
from pathlib import Path

from yolo_cuda import __version__
from yolo_cuda.engine.detection.detector import check_thresholds
from yolo_cuda.models import Network
from yolo_cuda.models.architecture import Size
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike, replacing
from yolo_cuda.weights import save

SUFFIXES = (".onnx", ".weights", ".safetensors")
MAX_ONNX_PARAMETERS = 500_000_000  # an ONNX file ends at 2 GiB


def export(
    model: Network,
    path: PathLike,
    size: Size | None = None,
    raw: bool = False,
    conf_thres: float = 0.25,
    iou_thres: float = 0.45,
    max_det: int = 300,
) -> list[Path]:
    """Returns the files written. `size` replaces the model's input size, and the other options are for ONNX.

    An ONNX graph ends in final detections, or with `raw` in the raw heads.
    """
    path = Path(path)
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: the name must end in one of {', '.join(SUFFIXES)}")
    metadata = model.metadata
    model = Network.from_state(model.architecture.adapted(size=size), model.state_dict(), model.names)
    model.metadata = metadata
    if suffix == ".onnx":
        check_thresholds(conf_thres, iou_thres, max_det)
        _write_onnx(model, path, None if raw else (conf_thres, iou_thres, max_det))
        return [path]
    if raw:
        raise InputError(f"{path}: raw heads are a choice for .onnx files only")
    return save(model, path)


def _write_onnx(model: Network, path: Path, thresholds: tuple[float, float, int] | None) -> None:
    from yolo_cuda.engine.export.onnx_detections import add_detections
    from yolo_cuda.engine.export.onnx_graph import Graph
    from yolo_cuda.engine.export.onnx_network import add_network

    architecture = model.architecture
    if architecture.num_parameters > MAX_ONNX_PARAMETERS:
        raise InputError(f"{path}: an ONNX file holds at most {MAX_ONNX_PARAMETERS:,} parameters")
    graph = Graph()
    heads = add_network(graph, model.folded(), graph.input("images", ["batch", 3, *model.input_size]))
    if thresholds:
        add_detections(graph, architecture, heads, *thresholds)
    else:
        for number, (head, index) in enumerate(zip(heads, architecture.heads, strict=True)):
            graph.output(f"head{number}", head, ["batch", *architecture.shapes[index][:3]])
    metadata = {"names": json.dumps(model.names), "spec": json.dumps(asdict(model.spec))}
    proto = graph.to_model(metadata, producer_name="yolo-cuda", producer_version=__version__)
    with replacing(path) as partial:
        partial.write_bytes(proto.SerializeToString())
