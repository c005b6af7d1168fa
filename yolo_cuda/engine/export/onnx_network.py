"""A folded network's layers as ONNX operators."""

import numpy as np

from yolo_cuda.engine.export.onnx_graph import Graph
from yolo_cuda.models import Network
from yolo_cuda.models.layers import (
    LUMA,
    SLOPES,
    AvgPool,
    Conv,
    MaxPool,
    Route,
    ScaleChannels,
    Shortcut,
    Upsample,
    inputs_of,
)


def add_network(graph: Graph, folded: Network, images: str) -> list[str]:
    """Returns the raw heads."""
    architecture = folded.architecture
    if architecture.channels == 1:
        images = graph.op("Conv", images, np.reshape(LUMA, (1, 3, 1, 1)), kernel_shape=[1, 1])
    values = {-1: images}
    for index, layer in enumerate(architecture.layers):
        values[index] = _add_layer(graph, folded, index, [values[source] for source in inputs_of(layer, index)])
        if isinstance(layer, Conv | Shortcut | ScaleChannels):
            values[index] = _activate(graph, values[index], layer.activation)
    return [values[index] for index in architecture.heads]


def _add_layer(graph: Graph, folded: Network, index: int, inputs: list[str]) -> str:
    layer = folded.architecture.layers[index]
    channels = [folded.architecture.shapes[source].channels for source in inputs_of(layer, index)]
    match layer:
        case Conv():
            weight, bias = (tensor.cpu().numpy() for tensor in folded.conv_block(index).conv.parameters())
            window = {"kernel_shape": [layer.size] * 2, "strides": [layer.stride] * 2, "pads": [layer.padding] * 4}
            return graph.op("Conv", *inputs, weight, bias, group=layer.groups, **window)
        case MaxPool(size=size, stride=stride, margins=(before, after)):
            pads = [before, before, after, after]
            return graph.op("MaxPool", *inputs, kernel_shape=[size] * 2, strides=[stride] * 2, pads=pads)
        case Shortcut():
            x, source = inputs
            if channels[1] > channels[0]:
                source = graph.slice(source, 1, 0, channels[0])
            elif channels[1] < channels[0]:
                source = graph.op("Pad", source, [0, 0, 0, 0, 0, channels[0] - channels[1], 0, 0])
            return graph.op("Add", x, source)
        case Route(groups=groups, group_id=part):
            if groups > 1:
                bounds = [(count // groups * part, count // groups * (part + 1)) for count in channels]
                inputs = [graph.slice(value, 1, *bound) for value, bound in zip(inputs, bounds, strict=True)]
            return graph.op("Concat", *inputs, axis=1) if len(inputs) > 1 else inputs[0]
        case Upsample(stride=factor):
            nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return graph.op("Resize", *inputs, "", [1.0, 1.0, factor, factor], **nearest)
        case AvgPool():
            return graph.op("GlobalAveragePool", *inputs)
        case ScaleChannels():
            return graph.op("Mul", *inputs)
    return inputs[0]  # dropout and yolo


def _activate(graph: Graph, x: str, activation: str) -> str:
    match activation:
        case "leaky":
            return graph.op("LeakyRelu", x, alpha=SLOPES["leaky"])
        case "relu":
            return graph.op("Relu", x)
        case "logistic":
            return graph.op("Sigmoid", x)
        case "swish":
            return graph.op("Mul", x, graph.op("Sigmoid", x))
        case "mish":
            return graph.op("Mul", x, graph.op("Tanh", graph.op("Softplus", x)))
    return x
