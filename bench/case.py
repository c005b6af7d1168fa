"""What a benchmark is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from inspect import signature
from typing import Any

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"
HALF = torch.bfloat16
OURS, FLOOR, COMPILED = "ours", "floor", "torch.compile"
EAGER, YOLOV5, TORCHVISION = "eager", "yolov5", "torchvision"
USUAL_DTYPE = HALF if ON_GPU else torch.float32
LARGE_BATCH = 64 if ON_GPU else 8
STOCK, STOCK_CHANNELS_LAST = "stock", "stock channels_last"
SIZE = 416
CACHE_BYTES = 128 << 20  # more than any last-level cache


@dataclass
class Work:
    inputs: list[tuple]  # taken in turn, so that no call finds its input in cache
    contenders: dict[str, Callable[[], Callable]]  # each makes the function to time; a peer that is absent skips
    summarise: Callable[[Any], Any] = lambda result: result  # what must agree between ours and a peer
    incomparable: tuple[str, ...] = (FLOOR,)  # contenders that compute something else
    tolerance: float = 1e-4
    moved_bytes: int = 0  # the least that the operation must read and write
    images: int = 0
    times_itself: bool = False  # the functions run once, and return their own seconds
    trains: bool = False  # every contender gets the heap settings that `train` uses on a CPU
    capturable: tuple[str, ...] = ()  # contenders to time under CUDA graph replay too


@dataclass
class Case:
    operation: str
    build: Callable[..., Work]
    contenders: tuple[str, ...]
    shape: dict[str, Any] = field(default_factory=dict)
    wide: bool = False  # only with --wide

    @property
    def label(self):
        return " ".join(f"{key}={str(value).removeprefix('torch.')}" for key, value in self.shape.items())

    def shrunk(self):
        """At a size that takes no time, and without compiling."""
        small = {"batch": 2, "size": 96} | ({"model": "tiny"} if self.shape.get("model") == "yolov3" else {})
        shape = self.shape | {
            key: small[key] for key in small.keys() & {*self.shape, *signature(self.build).parameters}
        }
        return replace(self, shape=shape, contenders=tuple(name for name in self.contenders if name != COMPILED))


def rotation(make, most=8):
    """Enough results of `make` to overflow the cache."""
    inputs = [make()]
    tensors = [value for value in torch.utils._pytree.tree_leaves(inputs) if isinstance(value, torch.Tensor)]
    count = min(most, CACHE_BYTES // max(sum(tensor.nbytes for tensor in tensors), 1) + 1)
    return inputs + [make() for _ in range(count - 1)]


def compiled(function):
    return torch.compile(function, dynamic=False)


def height_and_width(size):
    return (size, size) if isinstance(size, int) else tuple(map(int, size.split("x")))


def copy_of(moved_bytes):
    source = torch.ones(moved_bytes // 8, device=DEVICE)
    destination = source.clone()
    return lambda *_: destination.copy_(source)


def group(operation, build, contenders, headline, wide=()):
    """torch.compile takes half a minute a shape, so it runs on the last headline shape only."""
    for shape in (*headline, *wide):
        names = [name for name in contenders if name != COMPILED or shape is headline[-1]]
        yield Case(operation, build, (OURS, *names), shape, wide=shape not in headline)


def around(base):
    layouts, sizes = ("channels_last", "5d"), (320, 608, 1280, "384x640")
    other_dtype = torch.float32 if ON_GPU else HALF

    yield from (base | {"layout": layout} for layout in layouts)
    yield from (
        base | {"size": size, "batch": min(base["batch"], 2) if size == 1280 else base["batch"]} for size in sizes
    )
    yield from (
        base | {"classes": count, "batch": min(base["batch"], 2) if count > 80 else base["batch"]}
        for count in (1, 20, 1203)
    )
    yield base | {"dtype": other_dtype}
