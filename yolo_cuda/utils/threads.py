"""Runs decoding and encoding beside the network, with a bound on how much waits in memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

T = TypeVar("T")


def usable_cores() -> int:
    """The cores that this process may run on, which in a container or under a job scheduler is not all of them."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


WORKERS = min(8, usable_cores())


def run_ahead(jobs: Iterable[Callable[[], T]], workers: int, depth: int) -> Generator[T, None, None]:
    """Yields the jobs' results in order, while threads work on up to `depth` later ones."""
    jobs = iter(jobs)
    first = list(islice(jobs, 2))
    if len(first) < 2:  # a thread would only add to a single image's latency
        yield from (job() for job in first)
        return
    pool = ThreadPoolExecutor(workers)
    try:
        pending: deque[Future[T]] = deque()
        for job in chain(first, jobs):
            pending.append(pool.submit(job))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class Background:
    """Runs jobs whose results nobody needs. A job's error comes out of a later `run` or of `close`."""

    def __init__(self, workers: int) -> None:
        self._pool = ThreadPoolExecutor(workers)
        self._pending: deque[Future[Any]] = deque()
        self._depth = 2 * workers

    def run(self, job: Callable[[], object]) -> None:
        self._pending.append(self._pool.submit(job))
        if len(self._pending) > self._depth:
            self._pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown()
        while self._pending:
            self._pending.popleft().result()
