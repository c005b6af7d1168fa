"""What `Detector` needs from a model: raw heads for a batch of images, and what they mean."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from yolo_cuda.common.spec import HeadSpec


@dataclass(frozen=True)
class ModelInfo:
    """All that is known of a model without running it."""

    spec: HeadSpec
    names: list[str]
    input_size: tuple[int, int]  # (H, W)
    size_step: int | None  # it takes any sides that are multiples of this; None if only `input_size`
    resize: str = "letterbox"
    diou_beta: float | None = None  # as `postprocess` takes it
    metadata: Mapping[str, Any] = field(default_factory=dict)  # as a checkpoint holds it


class HeadSource(ABC):
    """A model made ready for inference. It takes its images on `device`, and computes in `dtype`."""

    info: ModelInfo
    device: torch.device
    dtype: torch.dtype

    @abstractmethod
    def __call__(self, images: Tensor) -> Sequence[Tensor]:
        """The raw heads on `device`, in any layout that `postprocess` reads.

        Args:
            images: RGB `[B, 3, H, W]` on `device`, uint8 or floating point in [0, 1], with any strides. They belong to
                the caller and are not changed.
        """

    @abstractmethod
    def in_float32(self) -> "HeadSource":
        """The same model in float32, for the images on which float16 overflows. Raises InputError if there is none."""


def as_input(images: Tensor, dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    """The images of `HeadSource.__call__` as floating point in [0, 1]."""
    inputs = images.to(dtype, memory_format=layout).contiguous(memory_format=layout)
    return inputs.div_(255) if images.dtype == torch.uint8 else inputs
