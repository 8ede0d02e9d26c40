"""Work on threads, a bounded way ahead of its reader. Pillow, hashlib and NumPy let go of the interpreter."""

import os
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def thread_count() -> int:
    """As many as PyTorch has, if it is loaded. torchrun leaves each process one of those, but a share of the cores."""
    share = (os.cpu_count() or 1) // int(os.environ["LOCAL_WORLD_SIZE"]) if "LOCAL_WORLD_SIZE" in os.environ else 1
    torch = sys.modules.get("torch")
    return min(16, max(share, torch.get_num_threads() if torch else cores()))


def cores() -> int:
    """Those that this process may use. `OMP_NUM_THREADS` sets them, as it does for PyTorch."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return max(1, int(asked))
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_groups[Label, Result](
    groups: Iterable[tuple[Label, Iterable[Callable[[], Result]]]], ahead: int
) -> Iterator[tuple[Label, list[Result]]]:
    """Each group's label and results, in order. Up to `ahead` later groups are under way meanwhile."""
    pool = ThreadPoolExecutor(thread_count())
    started: deque[tuple[Label, list[Any]]] = deque()

    def oldest() -> tuple[Label, list[Result]]:
        label, futures = started.popleft()
        return label, [future.result() for future in futures]

    try:
        for label, jobs in groups:
            started.append((label, [pool.submit(job) for job in jobs]))
            if len(started) > ahead:
                yield oldest()
        while started:
            yield oldest()
    finally:
        pool.shutdown(cancel_futures=True)
