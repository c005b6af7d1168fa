"""Times every case, after checking that each peer's result equals ours."""

import importlib
import itertools
import pkgutil
import statistics
import time
from contextlib import nullcontext

import pytest
import torch

from bench import cases
from bench.case import COMPILED, ON_GPU, OURS
from bench.memory import peak_bytes, saved_bytes
from yolo_cuda.cli.malloc import keeping_freed_memory

# Elsewhere a CPU's resident memory says more about the allocator than about the operation.
MEMORY_ON_CPU = ("v8DetectionLoss", "nms_rotated", "ultralytics rotated NMS", "ultralytics training step")

_current = {}


@pytest.fixture
def work(case):
    """Builds a case's inputs once for all its contenders, and drops the last case's."""
    if _current.get("case") is not case:
        _current.clear()
        torch.compiler.reset()
        torch.manual_seed(0)
        _current.update(work=case.build(**case.shape), case=case)
    with keeping_freed_memory() if _current["work"].trains and not ON_GPU else nullcontext():
        yield _current["work"]


def wait():
    if ON_GPU:
        torch.cuda.synchronize()


def replay_seconds(function, inputs):
    """The device time of one call, from a CUDA graph of one call on each input."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        for arguments in inputs:
            function(*arguments)
    wait()
    with torch.cuda.graph(graph):
        for arguments in inputs:
            function(*arguments)
    times = []
    for _ in range(20):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        wait()
        times.append(start.elapsed_time(end) / 1e3 / len(inputs))
    return statistics.median(times)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        pytest.param(case, name, id=f"{case.operation}-{case.label}-{name}", marks=[pytest.mark.wide] * case.wide)
        for module in pkgutil.iter_modules(cases.__path__, "bench.cases.")
        for case in importlib.import_module(module.name).cases()
        for name in case.contenders
    ],
)
def test_speed(benchmark, case, name, work):
    function, turns = work.contenders[name](), itertools.cycle(work.inputs)
    benchmark.group = f"{case.operation} {case.label}"
    info = {"operation": case.operation, "shape": case.label, "contender": name}
    benchmark.extra_info.update(info, moved_bytes=work.moved_bytes, images=work.images)
    if work.times_itself:
        benchmark.extra_info["seconds"] = benchmark.pedantic(function)
        return

    result = function(*work.inputs[0])
    if name == OURS:
        _current["ours"] = work.summarise(result)
    elif name not in work.incomparable and "ours" in _current:
        torch.testing.assert_close(work.summarise(result), _current["ours"], rtol=work.tolerance, atol=work.tolerance)
    del result

    def call():
        function(*next(turns))
        wait()

    started = time.perf_counter()
    call()
    rounds = max(8 if work.images else 3, min(2000, int(0.4 / (time.perf_counter() - started))))
    benchmark.pedantic(call, rounds=rounds, warmup_rounds=rounds // 4)
    if ON_GPU or case.operation in MEMORY_ON_CPU:
        benchmark.extra_info.update(peak_bytes=peak_bytes(call))
    if work.trains and name != COMPILED:  # a compiled graph refuses the hooks that count
        benchmark.extra_info.update(saved_bytes=saved_bytes(call))
    if ON_GPU:
        benchmark.extra_info.update(gpu=torch.cuda.get_device_name())
        if name in work.capturable:
            benchmark.extra_info["device_seconds"] = replay_seconds(function, work.inputs)
