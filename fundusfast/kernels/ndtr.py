"""Launcher of `LogNdtr2Task` in csrc/tasks.h."""

from torch import Tensor

from fundusfast.kernels import extension


def allocate(h: Tensor) -> tuple[Tensor, Tensor]:
    return h.new_empty(h.shape), h.new_empty(3, *h.shape)


def log_ndtr2(h: Tensor, k: Tensor, rho: Tensor) -> tuple[Tensor, Tensor]:
    """The value, and its derivatives by h, k and rho stacked. Inputs share a shape and a dtype."""
    value, gradient = allocate(h)
    extension.call("log_ndtr2", (h.numel(),), h, k, rho, value, gradient)
    return value, gradient
