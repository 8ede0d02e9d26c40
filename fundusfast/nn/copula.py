"""The copula loss as a module."""

from typing import Any

import torch
from torch import Tensor, nn

from fundusfast.errors import require
from fundusfast.ops.copula import Reduction, copula_nll


class CopulaLoss(nn.Module):
    """`ff.ops.copula_nll` with fixed, validated parameters. Move it to the predictions' device with `.to()`.

    sigma holds each continuous column's standard deviation, in its labels' units. gamma is the correlation
    matrix of the continuous columns followed by the binary ones.
    """

    sigma_bits: Tensor
    gamma_bits: Tensor

    def __init__(self, sigma: Any, gamma: Any, reduction: Reduction = "mean") -> None:
        super().__init__()
        sigma, gamma = (torch.as_tensor(t, dtype=torch.float64).detach().clone() for t in (sigma, gamma))
        require(sigma.dim() == 1, f"sigma must be a vector, not of shape {tuple(sigma.shape)}")
        require(bool(((sigma > 0) & sigma.isfinite()).all()), f"sigma must be positive, not {sigma.tolist()}")
        square = gamma.dim() == 2 and gamma.shape[0] == gamma.shape[1] >= len(sigma)
        require(square, f"gamma must be square and cover sigma's {len(sigma)} columns, not {tuple(gamma.shape)}")
        require(torch.allclose(gamma, gamma.T, rtol=0, atol=1e-6), "gamma must be finite and symmetric")
        require(bool(((gamma.diagonal() - 1).abs() <= 1e-6).all()), "gamma must have ones on its diagonal")
        require(bool(torch.linalg.cholesky_ex(gamma).info == 0), "gamma must be positive definite")
        # Stored as integers, so that `.half()` on an enclosing model cannot round gamma into a singular matrix.
        self.register_buffer("sigma_bits", sigma.view(torch.int64))
        self.register_buffer("gamma_bits", gamma.contiguous().view(torch.int64))
        self.reduction = reduction

    @property
    def sigma(self) -> Tensor:
        return self.sigma_bits.view(torch.float64)

    @property
    def gamma(self) -> Tensor:
        return self.gamma_bits.view(torch.float64)

    def forward(self, mean: Tensor, logit: Tensor, y_continuous: Tensor, y_binary: Tensor) -> Tensor:
        return copula_nll(mean, logit, y_continuous, y_binary, self.sigma, self.gamma, self.reduction)
