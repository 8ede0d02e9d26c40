"""Launcher of csrc/ndtr.h."""

import torch
from torch import Tensor

from fundusfast.kernels import extension


def allocate(h: Tensor, dtype: torch.dtype, differentiate: bool) -> tuple[Tensor, Tensor]:
    return h.new_empty(h.shape, dtype=dtype), h.new_empty((3 if differentiate else 0, *h.shape), dtype=dtype)


def log_ndtr2(h: Tensor, k: Tensor, rho: Tensor, dtype: torch.dtype, differentiate: bool) -> tuple[Tensor, Tensor]:
    """The value and, if asked for, its derivatives by h, k and rho stacked. Inputs share a shape."""
    value, gradient = allocate(h, dtype, differentiate)
    points = h.numel()
    flat = (t.reshape(points) for t in (h, k, rho, value))
    extension.call("log_ndtr2", (*flat, gradient.view(len(gradient), points).T), points)
    return value, gradient
