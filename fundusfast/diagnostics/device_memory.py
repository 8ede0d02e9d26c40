"""The memory of a PyTorch device: a GPU's own, or else the process's RAM."""

import itertools
import os
from collections.abc import Callable

import torch

from fundusfast.diagnostics import memory


def in_use(device: torch.device) -> int:
    return memory.CUDA_CONTEXT + torch.cuda.memory_allocated(device) if device.type == "cuda" else memory.resident()


def hold_under(limit: int, device: torch.device) -> None:
    """CUDA's allocator then frees its cache, or fails, before it passes the limit. RAM has no such cap."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        torch.cuda.set_per_process_memory_fraction(min(1.0, max(limit - memory.CUDA_CONTEXT, 0) / total), device)


def peak_of(work: Callable[[], object], device: torch.device) -> int:
    """The most bytes of tensors that it holds, above those that it began with."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler writes to stderr
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate((size for _, size in events), initial=0))
