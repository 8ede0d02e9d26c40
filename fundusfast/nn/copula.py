"""The copula loss as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from fundusfast.ops.copula import Reduction, as_parameters, copula_nll


class CopulaLoss(nn.Module):
    """`ff.ops.copula_nll` with fixed, validated parameters. Move it to the predictions' device with `.to()`.

    sigma holds each continuous column's standard deviation, in its labels' units. gamma is the correlation
    matrix of the continuous columns followed by the binary ones.
    """

    sigma_bits: Tensor
    gamma_bits: Tensor

    def __init__(self, sigma: Any, gamma: Any, reduction: Reduction = "mean") -> None:
        super().__init__()
        sigma, gamma = as_parameters(sigma, gamma)
        # Stored as integers, so that `.half()` on an enclosing model cannot round gamma into a singular matrix.
        self.register_buffer("sigma_bits", sigma.view(torch.int64))
        self.register_buffer("gamma_bits", gamma.view(torch.int64))
        self.reduction = reduction

    @property
    def sigma(self) -> Tensor:
        return self.sigma_bits.view(torch.float64)

    @property
    def gamma(self) -> Tensor:
        return self.gamma_bits.view(torch.float64)

    def forward(self, mean: Tensor, logit: Tensor, y_continuous: Tensor, y_binary: Tensor) -> Tensor:
        return copula_nll(mean, logit, y_continuous, y_binary, self.sigma, self.gamma, self.reduction)
