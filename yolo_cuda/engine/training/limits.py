"""Settings that cannot train, and memory that runs out, as one line of advice each."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from yolo_cuda.engine.training.distributed import ProcessGroup
from yolo_cuda.engine.training.schedule import Schedule
from yolo_cuda.engine.training.settings import Settings
from yolo_cuda.models import Architecture
from yolo_cuda.utils.device import choose_precision
from yolo_cuda.utils.errors import InputError

# On a CPU these come as plain RuntimeErrors: from torch's allocator, from C++ and from oneDNN.
_OUT_OF_MEMORY = ("DefaultCPUAllocator", "bad_alloc", "could not create a primitive", "could not create a memory")


def require_trainable(architecture: Architecture, settings: Settings, schedule: Schedule, group: ProcessGroup) -> None:
    images, left_over = divmod(settings.batch, group.world_size)
    if left_over:
        cause = f"batch {settings.batch} is shared by {group.world_size} processes"
        raise InputError(f"{cause}, so it must be a multiple of that")
    height, width = schedule.smallest_size()
    shapes = architecture.adapted(size=(height, width)).shapes
    norms = [
        shapes[index] for index, conv in architecture.convs.items() if conv.batch_norm and index >= settings.freeze
    ]
    if any(images * shape.height * shape.width == 1 for shape in norms):
        cause = f"one {height}x{width} image at a time leaves batch norm a single value to learn from"
        raise InputError(f"{cause}; try --batch {2 * group.world_size} or more")

    # Linux would not refuse the memory, but kill the process once it is used. The backward pass needs at least the
    # output of each convolution before and after its norm.
    if group.device.type == "cpu" and hasattr(os, "sysconf"):
        values = 2 * images * sum(shape.channels * shape.height * shape.width for shape in norms)
        needed = values * choose_precision(group.device, settings.precision, training=True).itemsize
        if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise _too_little_memory(settings, group)


@contextmanager
def advising_on_memory(settings: Settings, group: ProcessGroup) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or any(map(str(error).__contains__, _OUT_OF_MEMORY)):
            raise _too_little_memory(settings, group) from error
        raise


def _too_little_memory(settings: Settings, group: ProcessGroup) -> InputError:
    advice = "a smaller --size or --model" if settings.batch == group.world_size else "a smaller --batch or --size"
    if settings.batch % (2 * group.world_size) == 0 and settings.accumulate < 512:
        advice = f"--batch {settings.batch // 2} --accumulate {2 * settings.accumulate}, or {advice}"
    return InputError(f"{group.device} has too little memory for batch {settings.batch}; try {advice}")
