"""int8 by ONNX Runtime's static quantizer: int8 weights with a scale for each filter, and uint8 activations."""

import logging
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto
from onnxruntime.quantization import QuantType, quantize_static

from yolo_cuda.engine.detection.onnx_file import INPUT, prune
from yolo_cuda.engine.export.conditioning import Convolution, Statistics, equalize, measure, pool_before_activating
from yolo_cuda.engine.export.onnx_graph import Graph
from yolo_cuda.utils.errors import InputError

# With fewer channels than this, a convolution is no faster in int8, and has too few to average its noise out.
MIN_INT8_CHANNELS = 16
MAX_STEM_SHARE = 0.05  # of the weights, so that a thin layer deep in a network does not keep all before it in float


def quantize(graph: Graph, images: Sequence[np.ndarray]) -> Graph:
    """Takes a float32 graph that ends in its heads, and `[H, W, 3]` uint8 images of its size to calibrate on."""
    convolutions = Convolution.all_of(graph)
    in_float = _stem(graph, convolutions) | _head_layers(graph)
    quantized = [each for each in convolutions if each.node.name not in in_float]
    if not quantized:
        raise InputError("this model has no convolutions between its first and its heads, so nothing to quantize")
    pool_before_activating(graph, in_float)
    statistics = measure(graph, _feeds(images))
    equalize(graph, convolutions, statistics)
    unsigned = {each.node.name for each in quantized if _may_saturate(statistics[each.node.input[0]])}
    for each in quantized:
        each.correct_bias(statistics[each.node.input[0]].mean, levels=127.5 if each.node.name in unsigned else 127)
    for convolution in convolutions:
        convolution.store(graph)
    prune(graph.model)
    overrides = _pooled_ranges(graph, quantized, statistics)
    as_uint8 = [{"axis": 0, "quant_type": QuantType.QUInt8, "symmetric": True}]
    overrides |= {node.input[1]: as_uint8 for node in graph.nodes if node.name in unsigned}
    return Graph(_quantize_static(graph.model, images, in_float, overrides))


def _may_saturate(inputs: Statistics) -> bool:
    """x86 without VNNI adds two products in 16 bits. Inputs whose zero lies high in uint8 can overflow that.

    Runtimes take a slower, exact kernel where the weights are uint8 too.
    """
    return bool(-inputs.low.min() > inputs.high.max() / 3)


def _stem(graph: Graph, convolutions: list[Convolution]) -> set[str]:
    """The nodes before the first convolution from which on the network is wide enough for int8."""
    counts = list(accumulate(each.weight.size for each in convolutions))
    early = [each for each, count in zip(convolutions, counts, strict=True) if count <= MAX_STEM_SHARE * counts[-1]]
    thin = [index for index, each in enumerate(early) if min(len(each.weight), each.inputs) < MIN_INT8_CHANNELS]
    names = [node.name for node in graph.nodes]
    later = convolutions[max(thin, default=0) + 1 :]
    return set(names[: names.index(later[0].node.name)] if later else names)


def _head_layers(graph: Graph) -> set[str]:
    """Each head from the activation before its last convolution on: one scale cannot fit boxes and scores alike."""
    writers, names = graph.writers(), set()
    pending: list[NodeProto] = [writers[head] for head in graph.outputs()]
    while pending:
        node = pending.pop()
        names.add(node.name)
        before = [writers[value] for value in node.input if value in writers and writers[value].name not in names]
        if node.op_type == "Conv":
            names.update(each.name for each in before if each.op_type == "LeakyRelu")
        else:
            pending += before
    return names


def _feeds(images: Sequence[np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    return ({INPUT: image.transpose(2, 0, 1)[None].astype(np.float32, order="C") / 255} for image in images)


def _pooled_ranges(graph: Graph, quantized: list[Convolution], statistics: dict[str, Statistics]) -> dict[str, Any]:
    """A convolution that only a pool reads needs no range below the least value that the pool lets through."""
    readers, ranges = graph.readers(), {}
    for value in (each.node.output[0] for each in quantized):
        if [node.op_type for node in readers[value]] == ["MaxPool"]:
            pooled = statistics[readers[value][0].output[0]]
            ranges[value] = [{"rmin": pooled.low.min(), "rmax": pooled.high.max()}]
    return ranges


def _quantize_static(
    model: onnx.ModelProto, images: Sequence[np.ndarray], in_float: set[str], overrides: dict[str, Any]
) -> onnx.ModelProto:
    feeds = _feeds(images)
    with tempfile.TemporaryDirectory() as folder, _without_log_warnings():
        source, result = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        onnx.save_model(model, source)
        quantize_static(
            source,
            result,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            per_channel=True,
            activation_type=QuantType.QUInt8,
            nodes_to_exclude=sorted(in_float),
            extra_options={"TensorQuantOverrides": overrides},
        )
        return onnx.load_model(result)


@contextmanager
def _without_log_warnings() -> Iterator[None]:
    """The quantizer advises pre-processing that the exporter has done, and would set up the root logger to do so."""
    root, handler = logging.getLogger(), logging.NullHandler()
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
