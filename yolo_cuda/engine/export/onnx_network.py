"""A module as an ONNX graph from images to raw heads, by torch's exporter."""

import copy
import warnings
from typing import Any, cast

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from yolo_cuda.common.checks import check_heads
from yolo_cuda.engine.detection.head_source import ModelInfo
from yolo_cuda.engine.detection.onnx_file import INPUT, MAX_ONNX_BYTES, head_names, prune
from yolo_cuda.engine.detection.torch_heads import ModuleHeads
from yolo_cuda.engine.export.onnx_graph import Graph, attribute
from yolo_cuda.models import Network
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.text import plain

OPSET = 18  # the oldest that the exporter writes
IR_VERSION = 8  # the oldest that has this opset, so that older runtimes open the file


def trace_network(model: nn.Module, info: ModelInfo, dtype: torch.dtype) -> Graph:
    """The graph computes in `dtype`. Its input and its `[B, A*(5+C), gh, gw]` heads are always float32."""
    images = torch.zeros(2, 3, *info.input_size)  # the exporter would take a batch of one for a fixed size
    if isinstance(model, Network):
        module: nn.Module = model.folded()
    else:
        check_heads(ModuleHeads(model, info, images.device, torch.float32)(images), info.spec)
        module = copy.deepcopy(model)
    _check_weights(module, dtype)
    module = _Float32Interface(module, dtype).eval()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # the exporter's, about torch's own insides
            program = torch.onnx.export(
                module,
                (images,),
                input_names=[INPUT],
                output_names=head_names(info.spec),
                dynamic_shapes=({0: "batch"},),
                opset_version=OPSET,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = plain(str(error.__cause__ or error).strip().partition("\n")[0])
        raise InputError(f"torch.onnx.export cannot export this {type(model).__name__}: {cause}") from error
    graph = Graph(cast(torch.onnx.ONNXProgram, program).model_proto)
    _fold_padding_into_pools(graph)
    _drop_provenance(graph.model)
    prune(graph.model)
    return graph


class _Float32Interface(nn.Module):
    def __init__(self, module: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        # ONNX has no memory layouts, and the exporter would spell out the views of channels_last as loops.
        module.to("cpu", dtype, memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        self.module, self.dtype = module, dtype
        for layer in module.modules():  # a float32 constant in a user's forward would widen what follows it
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d | nn.Linear):
                layer.register_forward_pre_hook(lambda _, inputs: tuple(x.to(dtype) for x in inputs))

    def forward(self, images: Tensor) -> list[Tensor]:
        output = self.module(images.to(self.dtype))
        heads = [output] if isinstance(output, Tensor) else output
        return [(head.movedim(4, 2).flatten(1, 2) if head.ndim == 5 else head).float() for head in heads]


def _check_weights(module: nn.Module, dtype: torch.dtype) -> None:
    weights = list(module.parameters())
    if sum(weight.numel() for weight in weights) * dtype.itemsize > MAX_ONNX_BYTES:
        raise InputError(f"the model's weights are above the limit of {MAX_ONNX_BYTES:,} bytes for an ONNX file")
    if not all(weight.isfinite().all() for weight in weights):
        raise InputError("the model's weights hold NaN or infinity")
    # Batch norm's variances are the likeliest to overflow, and an infinite one would silence its channel unnoticed.
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if tensor.is_floating_point() and (tensor.to(dtype).isinf() & tensor.isfinite()).any():
            raise InputError(f"the values of {name} overflow float16; export the model in float32")


def _fold_padding_into_pools(graph: Graph) -> None:
    """torch pads a pool unevenly by a copy with minus infinity, which is slow and has no int8 form. ONNX needs none."""
    writers = graph.writers()
    for pool in graph.nodes:
        pad = writers.get(pool.input[0]) if pool.op_type == "MaxPool" else None
        if pad is None or pad.op_type != "Pad" or len(pad.input) != 3 or any(attribute(pool, "pads", ())):
            continue
        margins, fill = map(graph.constant, pad.input[1:])
        if margins is None or fill != -np.inf or margins.size != 8:
            continue
        outer, spatial = np.hsplit(margins.reshape(2, 4), 2)
        if not outer.any() and (spatial >= 0).all() and (spatial < attribute(pool, "kernel_shape", 0)).all():
            pool.input[0] = pad.input[0]
            others = [each for each in pool.attribute if each.name != "pads"]
            del pool.attribute[:]
            pool.attribute.extend([*others, onnx.helper.make_attribute("pads", spatial.ravel().tolist())])


def _drop_provenance(model: onnx.ModelProto) -> None:
    """The exporter notes the source line of each node, with the paths of the machine that it ran on."""
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.initializer]
    for part in parts:
        del part.metadata_props[:]
    model.ir_version = IR_VERSION
