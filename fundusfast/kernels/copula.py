"""Launcher of csrc/copula.h."""

import math

import torch
from torch import Tensor

from fundusfast.kernels import extension


def allocate(mean: Tensor, logit: Tensor, reduction: str) -> tuple[Tensor, Tensor]:
    dtype = torch.float64 if torch.float64 in (mean.dtype, logit.dtype) else torch.float32
    patients, labels = mean.shape[0], mean.shape[1] + logit.shape[1]
    loss = mean.new_empty((patients,) if reduction == "none" else (), dtype=dtype)
    return loss, mean.new_empty((patients, labels), dtype=dtype)


def copula_nll(
    mean: Tensor, logit: Tensor, y_continuous: Tensor, y_binary: Tensor, sigma: Tensor, gamma: Tensor, reduction: str
) -> tuple[Tensor, Tensor]:
    """The reduced loss and its gradient by [mean, logit]: one launch, and a sum beyond one block of patients."""
    loss, gradient = allocate(mean, logit, reduction)
    (patients, labels), binary = gradient.shape, logit.shape[1]
    weight = 1.0 if reduction != "mean" else 1 / patients if patients else math.nan
    losses = loss if reduction == "none" else loss.new_empty(patients, dtype=torch.float64)
    adds_up = reduction != "none" and patients <= extension.BLOCK
    outputs = (losses, gradient, loss if adds_up else loss.new_empty(0))
    extension.call(
        "copula_nll",
        (mean, logit, y_continuous, y_binary, sigma, gamma, *outputs),
        *(patients, labels - binary, binary, weight),
        cost=1 + binary**2 + labels**3 // 500,
        scratch=(labels + 3) * labels,
    )
    if reduction != "none" and not adds_up:
        torch.mul(losses.sum(), weight, out=loss)
    return loss, gradient
