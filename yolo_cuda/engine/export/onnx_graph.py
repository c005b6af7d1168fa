"""A thin builder of ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 17
IR_VERSION = 8  # the oldest that has this opset, so that older runtimes open the file

Dims = Sequence[int | str]


class Graph:
    """Values are named by strings. Any other operand becomes a constant: int64 if whole, else float32."""

    def __init__(self) -> None:
        self._proto = onnx.GraphProto(name="yolo_cuda")

    def input(self, name: str, dims: Dims) -> str:
        self._proto.input.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims))
        return name

    def output(self, name: str, value: str, dims: Dims, kind: int = onnx.TensorProto.FLOAT) -> None:
        self._proto.node.append(helper.make_node("Identity", [value], [name], name))
        self._proto.output.append(helper.make_tensor_value_info(name, kind, dims))

    def op(self, kind: str, *operands: Any, **attributes: Any) -> str:
        return self.ops(1, kind, *operands, **attributes)[0]

    def ops(self, outputs: int, kind: str, *operands: Any, **attributes: Any) -> list[str]:
        """An operator with several outputs."""
        inputs = [operand if isinstance(operand, str) else self._constant(operand) for operand in operands]
        name = f"{kind}_{len(self._proto.node)}"
        results = [f"{name}_{position}" for position in range(outputs)]
        self._proto.node.append(helper.make_node(kind, inputs, results, name, **attributes))
        return results

    def slice(self, value: str, axis: int, start: int, end: int) -> str:
        return self.op("Slice", value, [start], [end], [axis])

    def _constant(self, value: Any) -> str:
        array = np.asarray(value)
        array = array.astype(np.int64 if array.dtype.kind == "i" else np.float32, copy=False)
        name = f"constant_{len(self._proto.initializer)}"
        self._proto.initializer.append(numpy_helper.from_array(array, name))
        return name

    def to_model(self, metadata: dict[str, str], **fields: Any) -> onnx.ModelProto:
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(self._proto, opset_imports=opsets, ir_version=IR_VERSION, **fields)
        helper.set_model_props(model, metadata)
        return model
