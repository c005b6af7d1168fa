"""Rewrites that make a float32 graph faster in int8, or make it lose less there."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import onnx
from onnx import NodeProto

from yolo_cuda.engine.detection.onnx_file import prune
from yolo_cuda.engine.detection.onnx_runtime import open_session
from yolo_cuda.engine.export.onnx_graph import Graph, attribute

MAX_GAIN = 64  # a channel that calibration hardly woke may be louder on other photos
# Scaling a channel before one of these is the same as scaling it after.
_HOMOGENEOUS = ("LeakyRelu", "Relu", "MaxPool", "Resize")


class Statistics(NamedTuple):
    """Of each channel of a tensor, over the calibration images."""

    low: np.ndarray
    high: np.ndarray
    mean: np.ndarray


@dataclass
class Convolution:
    """A node with copies of its constants, which it may share with others until `store`."""

    node: NodeProto
    weight: np.ndarray  # [filters, inputs / groups, height, width]
    bias: np.ndarray
    groups: int

    @classmethod
    def all_of(cls, graph: Graph) -> list[Self]:
        """The graph's 2-D convolutions whose weights are constant, in order."""
        found = []
        for node in graph.nodes:
            if node.op_type == "Conv" and (weight := graph.constant(node.input[1])) is not None and weight.ndim == 4:
                bias = graph.constant(node.input[2]) if any(node.input[2:]) else np.zeros(len(weight), np.float32)
                if bias is not None:
                    found.append(cls(node, weight.copy(), bias.copy(), attribute(node, "group", 1)))
        return found

    @property
    def inputs(self) -> int:
        return self.groups * self.weight.shape[1]

    def store(self, graph: Graph) -> None:
        self.node.input[1:] = graph.add_constant(self.weight), graph.add_constant(self.bias)

    def by_weight(self, per_input: np.ndarray) -> np.ndarray:
        """Spreads one value for each input channel over the weights that read it."""
        return np.repeat(per_input.reshape(self.groups, -1, 1, 1), len(self.weight) // self.groups, axis=0)

    def correct_bias(self, mean_input: np.ndarray, levels: float) -> None:
        """Takes out the shift in each filter's mean output that rounding its weights to ±`levels` will cause."""
        step = np.abs(self.weight).max((1, 2, 3), keepdims=True).clip(np.finfo(np.float32).tiny) / levels
        error = self.weight - np.round(self.weight / step) * step
        self.bias += (error * self.by_weight(mean_input)).sum((1, 2, 3))


def measure(graph: Graph, feeds: Iterable[dict[str, np.ndarray]]) -> dict[str, Statistics]:
    """The statistics of what each convolution and pool reads and writes."""
    nodes = [node for node in graph.nodes if node.op_type in ("Conv", "MaxPool")]
    values = sorted({value for node in nodes for value in (node.input[0], node.output[0])})
    probe = onnx.ModelProto()
    probe.CopyFrom(graph.model)
    del probe.graph.output[:]
    probe.graph.output.extend(onnx.ValueInfoProto(name=value) for value in values)
    session, _ = open_session(probe.SerializeToString(), "cpu")
    seen: dict[str, list[tuple[np.ndarray, ...]]] = {value: [] for value in values}
    for feed in feeds:
        for value, tensor in zip(values, session.run(values, feed), strict=True):
            channels = tensor.swapaxes(0, 1).reshape(tensor.shape[1], -1)
            seen[value].append((channels.min(1), channels.max(1), channels.mean(1)))
    by_kind = {value: np.stack(rows, axis=1) for value, rows in seen.items()}
    return {value: Statistics(low.min(0), high.max(0), mean.mean(0)) for value, (low, high, mean) in by_kind.items()}


def pool_before_activating(graph: Graph, in_float: Collection[str]) -> None:
    """The result is the same. In int8 a leaky ReLU is a pass of its own, which then has a quarter of the values.

    And were a pool the last float node, ONNX Runtime would quantize before it and pool in its slowest layout.
    """
    readers = graph.readers()
    movable = [
        each
        for each in graph.nodes
        if each.op_type == "LeakyRelu" or (each.op_type == "Relu" and each.name in in_float)
    ]
    for first in movable:
        following = readers[first.output[0]]
        if [(node.op_type, len(node.output)) for node in following] == [("MaxPool", 1)] and attribute(
            first, "alpha", 0
        ) >= 0:
            second, attributes = following[0], [list(node.attribute) for node in (following[0], first)]
            first.op_type, second.op_type = second.op_type, first.op_type
            for node, swapped in zip((first, second), attributes, strict=True):
                del node.attribute[:]
                node.attribute.extend(swapped)
    prune(graph.model)


def equalize(graph: Graph, convolutions: list[Convolution], statistics: dict[str, Statistics]) -> None:
    """Turns up each convolution's quiet channels and turns down the weights that read them, so results stay the same.

    A tensor has one scale, which leaves a quiet channel few of the 256 levels. So has a filter, though, so the gap is
    shared equally between the two, unless each filter reads only one channel. `statistics` is kept true.
    """
    readers, by_name = graph.readers(), {each.node.name: each for each in convolutions}
    for producer in convolutions:
        values = [producer.node.output[0]]
        for value in values:
            values += [node.output[0] for node in readers[value] if node.op_type in _HOMOGENEOUS]
        ends = [node.name for value in values for node in readers[value] if node.op_type not in _HOMOGENEOUS]
        if not set(ends) <= by_name.keys() or not set(values).isdisjoint(graph.outputs()):
            continue
        consumers = [by_name[name] for name in ends]
        reach = np.maximum(-statistics[values[0]].low, statistics[values[0]].high).clip(np.finfo(np.float32).eps)
        gain = (reach.max() / reach).clip(max=MAX_GAIN)
        if any(consumer.weight.shape[1] > 1 for consumer in consumers):
            gain = np.sqrt(gain)
        producer.weight *= gain[:, None, None, None]
        producer.bias *= gain
        for consumer in consumers:
            consumer.weight /= consumer.by_weight(gain)
        for value in statistics.keys() & values:
            statistics[value] = Statistics(*(each * gain for each in statistics[value]))
