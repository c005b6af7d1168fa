"""Heads from one of our ONNX exports, through ONNX Runtime."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from yolo_cuda.engine.detection.head_source import HeadSource, as_input
from yolo_cuda.engine.detection.onnx_file import INPUT, head_shapes, read_export
from yolo_cuda.engine.detection.onnx_runtime import open_session
from yolo_cuda.utils.errors import InputError
from yolo_cuda.utils.files import PathLike
from yolo_cuda.utils.text import plain


class OnnxHeads(HeadSource):
    """Runs an export at its fixed size. `providers` lists ONNX Runtime's providers in use, the best first.

    Args:
        path: The `.onnx` file.
        device: None takes the best provider installed. A GPU needs ONNX Runtime's CUDA provider.
        precision: None, or the one that the file was exported in.
    """

    def __init__(
        self, path: PathLike, device: str | int | torch.device | None = None, precision: str | torch.dtype | None = None
    ) -> None:
        self._path = Path(path)
        network, self.info, exported = read_export(self._path)
        if precision is not None and str(precision).removeprefix("torch.") not in ("auto", exported):
            raise InputError(f"{path}: an export's precision is fixed, and this one's is {exported}")
        self.dtype = torch.float16 if exported == "float16" else torch.float32
        try:
            self._session, self.device = open_session(network.SerializeToString(), device, exported)
        except InputError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no base class of their own
            raise InputError(f"{path}: ONNX Runtime cannot load it ({plain(error)[:300]})") from error
        self.providers: list[str] = self._session.get_providers()
        self._shapes = dict(zip((head.name for head in network.graph.output), head_shapes(self.info), strict=True))

    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        if images.shape[1:] != (3, *self.info.input_size):
            raise InputError(f"{self._path} takes images of {[3, *self.info.input_size]}, got {[*images.shape[1:]]}")
        inputs = as_input(images, torch.float32, torch.contiguous_format)
        heads = {name: inputs.new_empty(len(inputs), *shape) for name, shape in self._shapes.items()}
        if len(inputs):
            binding = self._session.io_binding()
            binding.bind_input(INPUT, *_memory_of(inputs))
            for name, head in heads.items():
                binding.bind_output(name, *_memory_of(head))
            if inputs.is_cuda:  # ONNX Runtime works on a stream of its own, and waits for it before it returns
                torch.cuda.current_stream(self.device).synchronize()
            self._session.run_with_iobinding(binding)
        return list(heads.values())

    def in_float32(self) -> HeadSource:
        raise InputError(f"{self._path}: the model's values overflow float16; export it in float32")


def _memory_of(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.device.type, tensor.device.index or 0, np.float32, tuple(tensor.shape), tensor.data_ptr()
