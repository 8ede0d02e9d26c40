"""Time and memory of several ways to take one step, measured side by side."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fundusfast.ops.backend import Backend, use_backend

Measurements = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Variant:
    step: Callable[[], object]
    backend: Backend
    held: Iterable[Tensor] = ()  # inputs and parameters: they exist anyway, so saving them costs nothing


def compare(variants: Mapping[str, Variant], device: torch.device, seconds: float) -> Measurements:
    """For each variant: `ms` (the median), `saved_mib` and, on a GPU, `peak_mib` above what it began with.

    The variants take turns for about `seconds` each, so that a drifting machine affects them alike.
    """
    results: Measurements = {}
    repeats = {}
    for name, variant in variants.items():
        _time(variant, device, 1)  # compiles
        results[name] = _memory(variant, device)
        repeats[name] = max(1, int(0.02 / _time(variant, device, 1)))
    times: dict[str, list[float]] = {name: [] for name in variants}
    rounds, end = 0, time.perf_counter() + seconds * len(variants)
    while rounds < (5 if seconds else 1) or time.perf_counter() < end:
        rounds += 1
        for name, variant in variants.items():
            times[name].append(_time(variant, device, repeats[name]))
    return {name: {"ms": 1e3 * statistics.median(times[name]), **results[name]} for name in variants}


def speedup(measurements: Measurements) -> float:
    """Of "fundusfast" over the faster of the stock variants."""
    stock = min(measurements[name]["ms"] for name in ("eager", "compiled") if name in measurements)
    return stock / measurements["fundusfast"]["ms"]


def _time(variant: Variant, device: torch.device, repeats: int) -> float:
    """Wall time, so that launch overhead counts."""
    synchronize = torch.get_device_module(device).synchronize
    with use_backend(variant.backend):
        synchronize(device)
        start = time.perf_counter()
        for _ in range(repeats):
            variant.step()
        synchronize(device)
    return (time.perf_counter() - start) / repeats


def _memory(variant: Variant, device: torch.device) -> dict[str, float]:
    held = {tensor.untyped_storage().data_ptr() for tensor in variant.held}
    saved = {}

    def count(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in held:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        _time(variant, device, 1)
    memory = {"saved_mib": sum(saved.values()) / 2**20}
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        _time(variant, device, 1)
        memory["peak_mib"] = (torch.cuda.max_memory_allocated(device) - before) / 2**20
    return memory
