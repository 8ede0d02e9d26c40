"""Time and memory of several ways to take one step, measured side by side."""

import math
import statistics
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fundusfast.diagnostics.device_memory import peak_of
from fundusfast.ops.backend import Backend, use_backend

Measurements = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Variant:
    step: Callable[[], object]
    backend: Backend
    held: Iterable[Tensor] = ()  # inputs, parameters and optimiser state: they exist anyway, so are free to save


def compare(variants: Mapping[str, Variant], device: torch.device, seconds: float) -> Measurements:
    """For each variant: `ms` (the median), `saved_mib`, and `peak_mib`, which includes what it holds.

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
    """Of our fastest variant over stock PyTorch's. NaN if either side has none."""
    ours = [m["ms"] for name, m in measurements.items() if name.startswith("fundusfast")]
    stock = [m["ms"] for name, m in measurements.items() if not name.startswith("fundusfast")]
    return min(stock, default=math.nan) / min(ours, default=math.nan)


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


@contextmanager
def saved_bytes(held: Iterable[Tensor]) -> Iterator[list[int]]:
    """Lists the size of each storage that autograd saves, other than those of `held`."""
    seen, sizes = weakref.WeakSet(tensor.untyped_storage() for tensor in held), []

    def note(tensor: Tensor) -> Tensor:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def _memory(variant: Variant, device: torch.device) -> dict[str, float]:
    held = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in variant.held}
    with saved_bytes(variant.held) as saved:
        peak = peak_of(lambda: _time(variant, device, 1), device)
    return {"saved_mib": sum(saved) / 2**20, "peak_mib": (peak + sum(held.values())) / 2**20}
