"""GELU in place, with its slope. The launchers are the leaves that `reference/gelu.py` specifies."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.kernels.tiles import cdiv, store
from fundusfast.reference.gelu import OFFSET, STEPS, slope_dtype

CONSTANTS = {"STEPS": STEPS, "OFFSET": OFFSET, "BLOCK": 1024, "num_warps": 4}


@triton.jit
def _forward(
    x: tl.tensor, slope: tl.tensor, size: tl.tensor, STEPS: tl.constexpr, OFFSET: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Reads x; writes x and, if given, slope. A program owns BLOCK elements."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + i, i < size, 0.0).to(tl.float32)
    below = 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)  # Φ
    store(x + i, value * below, i < size)
    if slope is not None:
        rise = below + value * tl.exp(-0.5 * value * value) * 0.3989422804014327
        if slope.dtype.element_ty == tl.int8:
            rise = tl.floor(rise * STEPS + 0.5) - OFFSET
        store(slope + i, rise, i < size)


@triton.jit
def _backward(
    grad: tl.tensor, slope: tl.tensor, size: tl.tensor, STEPS: tl.constexpr, OFFSET: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Reads grad and slope; writes grad. A program owns BLOCK elements."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    rise = tl.load(slope + i, i < size, 0).to(tl.float32)
    if slope.dtype.element_ty == tl.int8:
        rise = (rise + OFFSET) * (1 / STEPS)
    store(grad + i, tl.load(grad + i, i < size, 0.0).to(tl.float32) * rise, i < size)


def gelu_(x: Tensor, traced: bool) -> Tensor | None:
    slope = torch.empty_like(x, dtype=slope_dtype(x.dtype)) if traced else None
    tiles.launch(_forward, cdiv(x.numel(), CONSTANTS["BLOCK"]), x, slope, x.numel(), **CONSTANTS)
    return slope


def gelu_backward_(grad: Tensor, slope: Tensor) -> None:
    tiles.launch(_backward, cdiv(grad.numel(), CONSTANTS["BLOCK"]), grad, slope, grad.numel(), **CONSTANTS)
