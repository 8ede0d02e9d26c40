"""The negative log density of continuous and binary labels under a Gaussian copula. See docs/copula.md."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.special import erfcx, log_ndtr

from fundusfast.reference import ndtr

TOLERANCE = 1e-5  # of gamma's symmetry and diagonal; above the 1e-6 step of a finite-difference check


def conditions(sigma: Tensor, gamma: Tensor) -> dict[str, Tensor]:
    """What the parameters must be, and whether they are. Nothing here waits for a GPU."""
    return {
        "sigma must be positive and finite": ((sigma > 0) & sigma.isfinite()).all(),
        "gamma must be finite and symmetric": ((gamma - gamma.mT).abs() <= TOLERANCE).all(),
        "gamma must have ones on its diagonal": ((gamma.diagonal(0, -2, -1) - 1).abs() <= TOLERANCE).all(),
        "gamma must be positive definite": (torch.linalg.cholesky_ex(gamma.detach()).info == 0).all(),
    }


def is_binary(labels: Tensor) -> Tensor:
    return (labels == 0) | (labels == 1) | labels.isnan()


def probit_of_logit(logit: Tensor) -> Tensor:
    """Φ⁻¹(sigmoid(logit)), by Newton's method on log Φ in the lower tail, where nothing saturates."""
    sign = torch.where(logit > 0, -1.0, 1.0)
    log_p = F.logsigmoid(sign * logit)
    z = -torch.sqrt(-2 * log_p)
    for step in range(8):
        z = z.detach() if step < 7 else z  # from the root, two steps have the exact first and second derivatives
        z = z - (log_ndtr(z) - log_p) * erfcx(-z / math.sqrt(2)) * math.sqrt(math.pi / 2)
    return sign * z


def copula_nll(
    log_ndtr2: Callable[[Tensor, Tensor, Tensor], Tensor],
    mean: Tensor,
    logit: Tensor,
    y_continuous: Tensor,
    y_binary: Tensor,
    sigma: Tensor,
    gamma: Tensor,
) -> Tensor:
    """The loss of each patient (N,), from float64 tensors. A NaN label is marginalised; bad input gives NaN.

    sigma and gamma may have a row for each patient. `log_ndtr2` is an argument so that fitting them by autograd
    can use the fast one.
    """
    valid = torch.stack(list(conditions(sigma, gamma).values())).all() & is_binary(y_binary).all(1)
    continuous, binary = mean.shape[1], logit.shape[1]
    gamma = (gamma + gamma.mT) / 2

    # A continuous label that was not measured becomes an independent one at its mean, which tells nothing.
    seen = ~y_continuous.isnan()
    q = torch.where(seen, y_continuous - mean, 0) / sigma
    identity = torch.eye(continuous, dtype=gamma.dtype, device=gamma.device)
    rows = gamma[..., :continuous, :] * seen[:, :, None]
    factor = torch.linalg.cholesky_ex(torch.where(seen[:, :, None] & seen[:, None], rows[..., :continuous], identity)).L
    solved = torch.linalg.solve_triangular(factor, torch.cat([q[:, :, None], rows[..., continuous:]], 2), upper=False)
    white, cross = solved[:, :, 0], solved[:, :, 1:]
    loss = torch.where(seen, (sigma * factor.diagonal(0, 1, 2)).log() - ndtr.log_phi(white), 0).sum(1)
    valid = valid & q.isfinite().all(1)

    # The binary labels' latent values, given the continuous ones.
    centre, cov = (white[:, :, None] * cross).sum(1), gamma[..., continuous:, continuous:] - cross.mT @ cross
    seen = ~y_binary.isnan()
    count = seen.sum(1)
    sign = torch.where(y_binary == 0, -1.0, 1.0) / cov.diagonal(0, 1, 2).sqrt()
    u = sign * (probit_of_logit(torch.where(seen, logit, 0)) + centre)
    loss = loss - torch.where(seen & (count == 1)[:, None], log_ndtr(u), 0).sum(1)
    if binary > 1:
        # Exact for two labels. With more, each label is in count − 1 pairs: a composite likelihood.
        j, k = torch.triu_indices(binary, binary, 1, device=logit.device)
        pairs = log_ndtr2(u[:, j], u[:, k], sign[:, j] * sign[:, k] * cov[:, k, j])
        loss = loss - torch.where(seen[:, j] & seen[:, k], pairs, 0).sum(1) / (count - 1).clamp_min(1)
    return loss * torch.where(valid, 1.0, math.nan)
