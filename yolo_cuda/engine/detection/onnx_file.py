"""What our ONNX files promise to their readers: the names of their tensors, and their metadata, each entry JSON."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError

from yolo_cuda.common.spec import HeadSpec
from yolo_cuda.engine.detection.head_source import ModelInfo
from yolo_cuda.models.architecture import as_height_width, as_resize
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import require_file
from yolo_cuda.utils.text import plain
from yolo_cuda.weights.metadata import dump_metadata

INPUT = "images"
MAX_ONNX_BYTES = 2**31 - 1  # protobuf's limit
# What the entries that version 0.1.0 did not write stand for.
_DEFAULT_ENTRIES = {"resize": '"letterbox"', "diou_beta": "null", "precision": '"float32"', "metadata": "{}"}


class OnnxExport(NamedTuple):
    network: onnx.ModelProto  # from the images to the raw heads
    info: ModelInfo
    precision: str


def head_names(spec: HeadSpec) -> list[str]:
    return [f"head{number}" for number in range(len(spec.strides))]


def head_shapes(info: ModelInfo) -> list[tuple[int, int, int]]:
    """The channels, height and width of each head."""
    spec, (height, width) = info.spec, info.input_size
    return [
        (len(anchors) * (5 + spec.num_classes), round(height / stride), round(width / stride))
        for anchors, stride in zip(spec.anchors, spec.strides, strict=True)
    ]


def metadata_entries(info: ModelInfo, precision: str) -> dict[str, str]:
    entries = {"names": info.names, "spec": asdict(info.spec), "resize": info.resize, "diou_beta": info.diou_beta}
    texts = {key: json.dumps(value) for key, value in (entries | {"precision": precision}).items()}
    return texts | {"metadata": dump_metadata(info.metadata)}


def read_export(path: Path) -> OnnxExport:
    """One of our exports, cut at its heads, so that the thresholds in the graph do not bind the reader."""
    if (size := require_file(path).stat().st_size) > MAX_ONNX_BYTES:
        raise InputError(f"{path}: {size:,} bytes is above the limit of {MAX_ONNX_BYTES:,} for an ONNX file")
    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        raise InputError(f"{path}: not a whole ONNX file") from None
    entries = _DEFAULT_ENTRIES | {entry.key: entry.value for entry in model.metadata_props}
    if not {"names", "spec"} <= entries.keys():
        raise InputError(f"{path}: not a whole export of yolo-cuda (its metadata does not describe the heads)")
    try:
        info = _read_info(model, entries)
        _cut_at_heads(model, info)
        return OnnxExport(model, info, json.loads(entries["precision"]))
    except (LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: the export is damaged or has been altered ({plain(error)[:200]})") from None


def prune(model: onnx.ModelProto) -> None:
    """Drops the nodes and constants that no output needs, and the shapes, which edits may have made untrue."""
    graph = model.graph
    needed = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        if needed.isdisjoint(graph.node[index].output):
            del graph.node[index]
        else:
            needed.update(_values_read(graph.node[index]))
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
    del graph.value_info[:]


def _values_read(node: onnx.NodeProto) -> list[str]:
    """Also by the bodies of loops and branches, which `onnx.utils.Extractor` overlooks."""
    inner = [each for attribute in node.attribute for each in attribute.g.node]
    return [*node.input, *(value for each in inner for value in _values_read(each))]


def _read_info(model: onnx.ModelProto, entries: dict[str, str]) -> ModelInfo:
    spec, names, resize, beta, metadata = (
        json.loads(entries[key]) for key in ("spec", "names", "resize", "diou_beta", "metadata")
    )
    spec = HeadSpec(**spec)
    if len(names) != spec.num_classes:
        raise ValueError(f"{len(names)} names for {spec.num_classes} classes")
    batch, _, height, width = (dim.dim_value for dim in model.graph.input[0].type.tensor_type.shape.dim)
    if batch or model.graph.input[0].name != INPUT:
        raise ValueError(f"its input must be called {INPUT} and take a batch of any size")
    size, beta = as_height_width((height, width)), None if beta is None else float(beta)
    return ModelInfo(spec, [*map(str, names)], size, None, as_resize(resize), beta, {**metadata})


def _cut_at_heads(model: onnx.ModelProto, info: ModelInfo) -> None:
    graph, heads = model.graph, head_names(info.spec)
    if not any(heads[0] in node.output for node in graph.node):
        # Version 0.1.0 named only raw heads. Its decode starts by reshaping each, and its networks reshape nothing.
        heads = [node.input[0] for node in graph.node if node.op_type == "Reshape"][: len(heads)]
    del graph.output[:]
    for name, shape in zip(heads, head_shapes(info), strict=True):
        graph.output.append(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *shape]))
    prune(model)
