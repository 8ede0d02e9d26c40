"""Leaves for GELU in place, keeping only its slope.

In bfloat16 the slope, which lies between −0.13 and 1.13, is one byte: round(slope · STEPS) − OFFSET. That holds 0
and 1 exactly, and is as fine as bfloat16 near 1. It would be too coarse for the other dtypes, which keep their own.
"""

import torch
from torch import Tensor

aten = torch.ops.aten
STEPS, OFFSET = 200, 100


def slope_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.int8 if dtype == torch.bfloat16 else dtype


def gelu_(x: Tensor, traced: bool) -> Tensor | None:
    """Overwrites x, which is dense, with GELU(x). Returns the slope if `traced`."""
    if not traced:
        aten.gelu_(x)
        return None
    slope = torch.empty_like(x, dtype=slope_dtype(x.dtype))
    coded = slope.dtype == torch.int8
    for piece, out in zip(_pieces(x), _pieces(slope), strict=True):
        steps = torch.full_like(piece, STEPS) if coded else out.fill_(1)
        aten.gelu_backward(steps, piece, grad_input=steps)
        if coded:
            out.copy_(steps.round_().sub_(OFFSET))
        aten.gelu_(piece)
    return slope


def gelu_backward_(grad: Tensor, slope: Tensor) -> None:
    """Multiplies `grad`, which is dense, by the slope."""
    if slope.dtype != torch.int8:
        grad.mul_(slope)
        return
    zero = grad.new_zeros(())
    for piece, code in zip(_pieces(grad), _pieces(slope), strict=True):
        torch.addcmul(zero, piece, code.to(grad.dtype).add_(OFFSET), value=1 / STEPS, out=piece)  # rounds once


def _pieces(x: Tensor) -> tuple[Tensor, ...]:
    """Pieces whose temporaries stay in a CPU's cache. Splitting would fix a symbolic size."""
    return x.view(-1).split(2**20) if x.is_cpu and isinstance(x.numel(), int) else (x.view(-1),)
