"""`fit_copula`: σ from the residuals, then Γ by penalised likelihood or as the paper does."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.copula import uncertainty
from fundusfast.copula.data import as_data
from fundusfast.errors import InputError, require
from fundusfast.ops.copula import copula_nll
from fundusfast.reference.copula import probit_of_logit

MIN_PATIENTS = 10
MIN_EIGENVALUE = 1e-4
DEFAULT_PENALTY = 4.0  # chosen by benchmarks/copula_fit.py


@dataclass(frozen=True)
class CopulaFit:
    """Float64 tensors on the predictions' device. gamma's order: the continuous columns, then the binary ones."""

    sigma: Tensor
    gamma: Tensor
    sigma_se: Tensor | None = None  # standard errors, if they were computed
    gamma_se: Tensor | None = None


def fit_copula(
    mean: Any,
    logit: Any,
    y_continuous: Any,
    y_binary: Any,
    method: Literal["likelihood", "paper"] = "likelihood",
    penalty: float = DEFAULT_PENALTY,
    standard_errors: bool = True,
) -> CopulaFit:
    """Fits the parameters of `ff.nn.CopulaLoss`. Give it held-out predictions: training residuals are too small.

    Takes tensors or arrays, shaped as for the loss; NaN marks a label that was not measured.
    "likelihood" minimises the summed loss − penalty · log det Γ, so its pull towards independence fades as
    data grows. "paper" correlates residuals with predicted scores, and is not consistent, so it has no standard
    errors. They take a backward pass for each entry of Γ, which with dozens of columns outlasts the fit.
    """
    require(method in ("likelihood", "paper"), f'method must be "likelihood" or "paper", not {method!r}')
    require(0 <= penalty < math.inf, f"penalty must be finite and not negative, not {penalty}")
    device = mean.device if isinstance(mean, Tensor) else torch.device("cpu")
    # The fit needs autograd even if it is called from an evaluation loop.
    with torch.inference_mode(False), torch.enable_grad():
        data = as_data(mean, logit, y_continuous, y_binary)
        _require_enough(*data)
        residual = data[2] - data[0]
        if method == "paper":
            fitted = _as_in_paper(residual, data[1])
        else:
            sigma = residual.square().nanmean(0).sqrt()
            gamma = _by_likelihood(data, sigma, penalty)
            errors = uncertainty.standard_errors(data, sigma, gamma, penalty) if standard_errors else ()
            fitted = (sigma, gamma, *errors)
    return CopulaFit(*(t.to(device) for t in fitted))


def _require_enough(mean: Tensor, logit: Tensor, y_continuous: Tensor, y_binary: Tensor) -> None:
    for name, predictions, labels in (("y_continuous", mean, y_continuous), ("y_binary", logit, y_binary)):
        for column in range(labels.shape[1]):
            seen = ~labels[:, column].isnan()
            values, predicted, where = (labels[seen, column], predictions[seen, column], f"column {column} of {name}")
            require(len(values) >= MIN_PATIENTS, f"{where} has {len(values)} patients; the fit needs {MIN_PATIENTS}")
            if name == "y_continuous":
                require(bool((values != predicted).any()), f"{where} is predicted exactly, so its sigma would be 0")
            else:
                require(len(values.unique()) == 2, f"{where} has one class only")


def _correlation(free: Tensor, size: int) -> Tensor:
    """A positive definite correlation matrix from any size·(size − 1)/2 numbers."""
    identity = torch.eye(size, dtype=free.dtype)
    factor = F.normalize(identity.index_put(tuple(torch.tril_indices(size, size, -1)), free))
    # If two columns' residuals are the same, the likelihood grows without limit towards a singular matrix.
    return torch.lerp(factor @ factor.T, identity, MIN_EIGENVALUE)


def _by_likelihood(data: list[Tensor], sigma: Tensor, penalty: float) -> Tensor:
    mean, logit, y_continuous, y_binary = data
    size = mean.shape[1] + logit.shape[1]
    free = torch.zeros(size * (size - 1) // 2, dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS([free], max_iter=200, tolerance_change=1e-12, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        gamma = _correlation(free, size)
        loss = copula_nll(mean, logit, y_continuous, y_binary, sigma, gamma) - penalty * gamma.logdet() / len(mean)
        loss.backward()
        return loss.detach()

    if size > 1:
        optimizer.step(objective)
    gamma = _correlation(free.detach(), size)
    return ((gamma + gamma.T) / 2).fill_diagonal_(1)


def _as_in_paper(residual: Tensor, logit: Tensor) -> tuple[Tensor, ...]:
    """Pearson correlations over the patients with every score, which keeps the matrix positive semi-definite."""
    scores = torch.cat([residual, probit_of_logit(logit)], dim=1)
    scores = scores[~scores.isnan().any(1)]
    require(len(scores) >= MIN_PATIENTS, f"{len(scores)} patients are complete; the fit needs {MIN_PATIENTS}")
    gamma = torch.atleast_2d(torch.corrcoef(scores.T))
    if torch.linalg.cholesky_ex(gamma).info != 0 or not gamma.isfinite().all():
        raise InputError('the paper\'s Γ is singular, as a score is constant or repeats another; use "likelihood"')
    return torch.from_numpy(np.nanstd(residual.numpy(), axis=0, ddof=1)), gamma
