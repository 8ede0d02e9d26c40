"""The bivariate normal CDF in log space. docs/copula.md derives the integral."""

import math
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.special import log_ndtr

LOG_SQRT_2PI = 0.5 * math.log(2 * math.pi)
_DEPTH = 38.0  # the integrand is cut where it has fallen to exp(−38) of its peak
_FAR = 1e100  # stands in for infinity: its square is finite, and Φ is exactly 0 or 1 there
_POINTS_AT_ONCE = 4096


def _gauss_legendre(panels: int) -> Tensor:
    """Nodes and weights (2, 16 · panels) of the composite rule on [0, 1]."""
    nodes, weights = np.polynomial.legendre.leggauss(16)
    nodes = (np.arange(panels)[:, None] + (nodes + 1) / 2).ravel()
    return torch.from_numpy(np.stack([nodes, np.tile(weights / 2, panels)]) / panels)


_RULES = _gauss_legendre(1), _gauss_legendre(32)


def log_phi(z: Tensor) -> Tensor:
    return -0.5 * z * z - LOG_SQRT_2PI


def _log_antithetic(h: Tensor, k: Tensor, rule: Tensor) -> Tensor:
    """log Φ₂(h, k; −1) = log P(−high < Z < low), where low ≤ high are h and k."""
    low, high, width = torch.minimum(h, k), torch.maximum(h, k), (h + k).clamp_min(0)
    tails = log_ndtr(low) + torch.log1p(-torch.exp(log_ndtr(-high) - log_ndtr(low)))
    body = torch.log1p(-log_ndtr(-low).exp() - log_ndtr(-high).exp())
    # Either difference cancels on a narrow interval, where the density is easy to integrate.
    step = width[:, None] * rule[0]
    narrow = log_phi(low) + (width * (torch.exp(step * (low[:, None] - step / 2)) @ rule[1])).log()
    return torch.where(width * high.abs().clamp_min(1) < 1, narrow, torch.where(low > 0, body, tails))


def _log_integral(h: Tensor, k: Tensor, rho: Tensor, rule: Tensor) -> Tensor:
    """log ∫ φ₂(h, k; r) dr over [−1, ρ], in the variable log w, w = √((1 + r) / (1 − r))."""
    a, b = (h + k).abs() / math.sqrt(8), (h - k).abs() / math.sqrt(8)
    end = torch.sqrt((1 + rho) / (1 - rho))
    least = (a / end - b * end).clamp_min(0)  # the smallest |a / w − b w| in range
    reach = torch.sqrt(least**2 + _DEPTH)
    root = (reach + torch.sqrt(reach**2 + 4 * a * b)) / 2
    top = torch.minimum(end, root / b)
    bottom = torch.maximum(a / root, top.clamp_max(1) * math.exp(-_DEPTH))
    length = torch.log(top / bottom).clamp_min(1e-16)
    w = top[:, None] * torch.exp(-length[:, None] * rule[0])
    excess = (a[:, None] / w - b[:, None] * w) ** 2 - least[:, None] ** 2
    total = (torch.exp(-excess.clamp(0, 2 * _DEPTH)) / (w + 1 / w)) @ rule[1]
    return torch.log(total * length / math.pi) - least**2 - torch.maximum(h * h, k * k) / 2


def _copy_rules(device: torch.device) -> list[Tensor]:
    # Without non_blocking, a copy to a GPU would wait for all the work queued before it.
    return [rule.to(device, non_blocking=True) for rule in _RULES]


_kept_rules = cache(_copy_rules)  # a CUDA graph cannot record a copy from the host


def _value(h: Tensor, k: Tensor, rho: Tensor) -> Tensor:
    traced = torch.compiler.is_compiling() or type(h) is not Tensor
    short, long = (_kept_rules if h.is_cuda and not traced else _copy_rules)(h.device)
    antithetic = _log_antithetic(h, k, short)
    value = torch.logaddexp(antithetic, _log_integral(h, k, rho, long))
    marginal = log_ndtr(torch.minimum(h, k))
    value = torch.where(rho == -1, antithetic, torch.minimum(value, marginal))
    value = torch.where((rho == 1) | (torch.maximum(h, k) == _FAR), marginal, value)
    value = torch.where(torch.minimum(h, k) == -_FAR, -math.inf, value)
    return torch.where(rho.abs() <= 1, value, math.nan)


def gradient(h: Tensor, k: Tensor, rho: Tensor, value: Tensor) -> list[Tensor]:
    """Of `value` = log Φ₂, by h, k and rho. It is differentiable in turn."""
    h, k = h.clamp(-_FAR, _FAR), k.clamp(-_FAR, _FAR)
    spread = torch.sqrt((1 - rho) * (1 + rho)).clamp_min(1e-50)
    k_given_h, h_given_k = (k - rho * h) / spread, (h - rho * k) / spread
    logs = (
        log_phi(h) + log_ndtr(k_given_h),
        log_phi(k) + log_ndtr(h_given_k),
        log_phi(h) + log_phi(k_given_h) - spread.log(),
    )
    return [torch.where(value == -math.inf, 0, torch.exp(log - value)) for log in logs]


class _LogNdtr2(torch.autograd.Function):
    """The gradient has a closed form, so the quadrature is never differentiated."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, k: Tensor, rho: Tensor) -> Tensor:
        pieces = zip(*(t.flatten().split(_POINTS_AT_ONCE) for t in (h, k, rho)), strict=True)
        value = torch.cat([_value(*piece) for piece in pieces]).view(h.shape).clone()
        ctx.save_for_backward(h, k, rho, value)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad * slope for slope in gradient(*ctx.saved_tensors))


def log_ndtr2(h: Tensor, k: Tensor, rho: Tensor) -> Tensor:
    """log P(X ≤ h, Y ≤ k) for standard normals with correlation rho. Float64 tensors of one shape."""
    return _LogNdtr2.apply(h.clamp(-_FAR, _FAR), k.clamp(-_FAR, _FAR), rho)
