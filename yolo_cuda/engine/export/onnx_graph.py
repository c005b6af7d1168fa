"""A thin editor of ONNX graphs."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper, numpy_helper


class Graph:
    """Edits a model in place. Values are named by strings, and nodes stand in the order in which they can run."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = model
        self.nodes = model.graph.node
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        taken = {
            *self._constants,
            *self.writers(),
        }  # the quantizer gives a constant's name to the node that restores it
        self._free_names = (name for number in count() if (name := f"yolo/constant_{number}") not in taken)

    def readers(self) -> dict[str, list[NodeProto]]:
        """The nodes that read each value now."""
        readers = defaultdict(list)
        for node in self.nodes:
            for value in node.input:
                readers[value].append(node)
        return readers

    def writers(self) -> dict[str, NodeProto]:
        return {value: node for node in self.nodes for value in node.output}

    def outputs(self) -> list[str]:
        return [output.name for output in self.model.graph.output]

    def constant(self, value: str) -> np.ndarray | None:
        """The content of a value, or None if it is computed."""
        return numpy_helper.to_array(self._constants[value]) if value in self._constants else None

    def add_constant(self, content: Any) -> str:
        """Whole numbers become int64, and others float32."""
        array = np.asarray(content)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32, copy=False)
        name = next(self._free_names)
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        self._constants[name] = self.model.graph.initializer[-1]
        return name

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        """Appends an operator. An operand that is not a string becomes a constant."""
        return self.ops(1, kind, *operands, **attributes)[0]

    def ops(self, outputs: int, kind: str, *operands: Any, **attributes: Any) -> list[str]:
        """Appends an operator with several outputs."""
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        name = f"yolo/{kind}_{len(self.nodes)}"
        results = [f"{name}_{position}" for position in range(outputs)]
        self.nodes.append(helper.make_node(kind, inputs, results, name, **attributes))
        return results

    def slice(self, value: str, axis: int, start: int, end: int) -> str:
        return self.op("Slice", value, [start], [end], [axis])

    def output(self, name: str, value: str, dims: Sequence[int | str], kind: int = onnx.TensorProto.FLOAT) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name], name))
        self.model.graph.output.append(helper.make_tensor_value_info(name, kind, dims))


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)
