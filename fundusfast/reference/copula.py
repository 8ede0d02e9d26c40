"""The negative log density of continuous and binary labels under a Gaussian copula. See docs/copula.md."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.special import erfcx, log_ndtr

from fundusfast.reference import ndtr


def probit_of_logit(logit: Tensor) -> Tensor:
    """Φ⁻¹(sigmoid(logit)), by Newton's method on log Φ in the lower tail, where nothing saturates."""
    sign = torch.where(logit > 0, -1.0, 1.0)
    log_p = F.logsigmoid(sign * logit)
    z = -torch.sqrt(-2 * log_p)
    for _ in range(7):
        z = z.detach()  # at the root, the last step alone has the exact derivative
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
    """The loss of each patient (N,), from float64 tensors. A NaN label is marginalised.

    `log_ndtr2` is an argument so that fitting sigma and gamma by autograd can use the fast one.
    """
    patients, binary = logit.shape
    loss = mean[:, :0].sum(1)  # zeros, and part of the graph even with no continuous label

    # Condition the latent normal vector on one measured continuous label after another.
    centre, cov = mean.new_zeros(patients, len(gamma)), gamma.expand(patients, -1, -1)
    for i in range(mean.shape[1]):
        seen = ~y_continuous[:, i].isnan()
        surprise = torch.where(seen, y_continuous[:, i] - mean[:, i], 0) / sigma[i] - centre[:, 0]
        variance = torch.where(seen, cov[:, 0, 0], 1)
        term = sigma[i].log() + variance.log() / 2 - ndtr.log_phi(surprise / variance.sqrt())
        loss = loss + torch.where(seen, term, 0)
        slope = cov[:, 1:, 0] * (seen / variance)[:, None]
        centre = centre[:, 1:] + slope * surprise[:, None]
        cov = cov[:, 1:, 1:] - slope[:, :, None] * cov[:, None, 1:, 0]

    seen = ~y_binary.isnan()
    count = seen.sum(1)
    sign = torch.where(y_binary == 0, -1.0, 1.0) / cov.diagonal(dim1=1, dim2=2).sqrt()
    u = sign * (probit_of_logit(torch.where(seen, logit, 0)) + centre)
    loss = loss - torch.where(seen & (count == 1)[:, None], log_ndtr(u), 0).sum(1)
    if binary > 1:
        # Exact for two labels. With more, each label is in count − 1 pairs: a composite likelihood.
        j, k = torch.triu_indices(binary, binary, 1, device=logit.device)
        pairs = log_ndtr2(u[:, j], u[:, k], sign[:, j] * sign[:, k] * cov[:, k, j])
        loss = loss - torch.where(seen[:, j] & seen[:, k], pairs, 0).sum(1) / (count - 1).clamp_min(1)
    return loss * torch.where((seen & (y_binary != 0) & (y_binary != 1)).any(1), math.nan, 1.0)
