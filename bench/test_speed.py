"""Times every case, after checking that each peer's result equals ours."""

import importlib
import itertools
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
CPU_ONLY = ("int8 export", "JPEG decoding")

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


def pytest_generate_tests(metafunc):
    chosen = [case for name in cases.MODULES for case in importlib.import_module(f"bench.cases.{name}").cases()]
    if metafunc.config.getoption("--smoke"):
        chosen = list({case.operation: case.shrunk() for case in reversed(chosen)}.values())
    elif not metafunc.config.getoption("--wide"):
        chosen = [case for case in chosen if not case.wide]
    runs = [
        pytest.param(case, name, id=f"{case.operation}-{case.label}-{name}")
        for case in chosen
        if not (ON_GPU and case.operation in CPU_ONLY)
        for name in case.contenders
    ]
    metafunc.parametrize(("case", "name"), runs)


def test_speed(benchmark, case, name, work, pytestconfig):
    is_smoke = pytestconfig.getoption("--smoke")
    function, turns = work.contenders[name](), itertools.cycle(work.inputs)
    benchmark.group = f"{case.operation} {case.label}"
    info = {"operation": case.operation, "shape": case.label, "contender": name}
    benchmark.extra_info.update(info, moved_bytes=work.moved_bytes, images=work.images)
    if work.times_itself:
        if is_smoke:
            pytest.skip("a whole run cannot be shrunk")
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
    rounds = 1 if is_smoke else max(8 if work.images else 3, min(2000, int(0.4 / (time.perf_counter() - started))))
    benchmark.pedantic(call, rounds=rounds, warmup_rounds=rounds // 4)
    if ON_GPU or case.operation in MEMORY_ON_CPU:
        benchmark.extra_info.update(peak_bytes=peak_bytes(call))
    if case.operation.endswith("training step") and name != COMPILED:  # a compiled graph refuses the hooks that count
        benchmark.extra_info.update(saved_bytes=saved_bytes(call))
    if ON_GPU:
        benchmark.extra_info.update(gpu=torch.cuda.get_device_name())
        if name in work.capturable and not is_smoke:
            benchmark.extra_info["device_seconds"] = replay_seconds(function, work.inputs)
