"""The order in which a network runs its blocks, and when each output can be let go."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from yolo_cuda.models.architecture import Architecture
from yolo_cuda.models.layers import Dropout, Shortcut, inputs_of


class Step(NamedTuple):
    block: int
    inputs: tuple[int, ...]
    output: int
    release: tuple[int, ...] = ()


def plan_steps(architecture: Architecture) -> tuple[Step, ...]:
    """One step for each layer that does something, except that a convolution takes over a plain shortcut after it."""
    origins = {-1: -1}  # where each layer's output is found
    inputs = {}
    for index, layer in enumerate(architecture.layers):
        if layer == Dropout(0):
            origins[index] = origins[index - 1]
        else:
            origins[index], inputs[index] = index, tuple(origins[source] for source in inputs_of(layer, index))
    readers = Counter(source for sources in inputs.values() for source in sources)
    steps: list[Step] = []
    for index, sources in inputs.items():
        if _is_residual_add(architecture, index) and sources[0] in architecture.convs and readers[sources[0]] == 1:
            steps[-1] = Step(sources[0], (*steps[-1].inputs, sources[1]), index)
        else:
            steps.append(Step(index, sources, index))
    return with_releases(steps)


def with_releases(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Lets each output go after the last step that reads it."""
    last_reader = {source: step for step in steps for source in step.inputs}
    return tuple(
        step._replace(release=tuple({source for source in step.inputs if last_reader[source] is step}))
        for step in steps
    )


def _is_residual_add(architecture: Architecture, index: int) -> bool:
    layer, shapes = architecture.layers[index], architecture.shapes
    return (
        isinstance(layer, Shortcut)
        and layer.activation == "linear"
        and shapes[layer.source].channels == shapes[index].channels
    )
