"""Each pass that is bound by memory traffic, beside a plain copy of the bytes that it must move."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fundusfast.diagnostics import benchmark, samples
from fundusfast.diagnostics.timing import Measurements, Variant, compare
from fundusfast.ops.backend import leaves, takes_kernel
from fundusfast.reference.conv_layers import BatchNorm, Grad, Map, Window

MAPS = {"paper": (8, 256, 325, 24), "small": (8, 128, 128, 32), "tiny": (2, 16, 16, 8)}
FEATURES = {"paper": (8, 1536, 16, 21), "small": (8, 1280, 8, 8), "tiny": (2, 64, 8, 8)}


def _passes(size: str, device: torch.device, dtype: torch.dtype) -> dict[str, tuple[Callable[[], object], int]]:
    """Each pass, and the elements that it reads and writes."""
    x, other, third = torch.randn(3, *MAPS[size], device=device, dtype=dtype)
    kernel, channels, n = takes_kernel("mbconv", "Triton", x), x.shape[3], x.numel()
    norms, pointwise, depthwise = (leaves(name, kernel) for name in ("batch_norm", "pointwise", "depthwise"))

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, device=device)

    norm = BatchNorm(draw(channels), draw(channels), None, None, None, 1e-3, 0.1, True)
    weight, taps, window = draw(channels, channels, 1, 1), draw(channels, 1, 3, 3), Window(3, 1, False)
    normed = pointwise.forward(Map(x), weight, norm, False)
    grad: Grad = norms.finish_backward(other, normed, None)
    pool = samples.lap(FEATURES[size]).to(device, dtype)
    pooled = sum(t.numel() for t in (*pool.inputs.values(), *pool.forward()))
    passes = {
        "BatchNorm + skip": (lambda: norms.finish(normed, None, other), 3 * n),
        "BatchNorm's gradient sums": (lambda: norms.finish_backward(other, normed, None), 2 * n),
        "1×1 with its moments": (lambda: pointwise.forward(Map(x), weight, norm, True), 2 * n),
        "1×1, backward": (lambda: pointwise.backward(grad, third, weight, None, True), 4 * n),
        "BatchNorm + SiLU + 3×3 depthwise": (lambda: depthwise.forward(normed, taps, window, norm), 2 * n),
    }
    named = {f"{name} {MAPS[size]}": found for name, found in passes.items()}
    return named | {f"lap_flatten and back {FEATURES[size]}": (benchmark.variant(pool, "auto").step, 2 * pooled)}


def run(size: str, device: torch.device, dtype: torch.dtype, seconds: float) -> Iterator[tuple[str, Measurements]]:
    for name, (step, elements) in _passes(size, device, dtype).items():
        source, target = torch.ones(2, elements // 2, device=device, dtype=dtype)
        variants = {"fundusfast": Variant(step, "auto"), "copy": Variant(partial(target.copy_, source), "auto")}
        yield name, compare(variants, device, seconds)
