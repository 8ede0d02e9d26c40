"""Standard errors of the fitted σ and Γ."""

import torch
from torch import Tensor

from fundusfast.ops import log_ndtr2
from fundusfast.reference.copula import copula_nll


def standard_errors(data: list[Tensor], sigma: Tensor, gamma: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """From the sandwich A⁻¹ B A⁻ᵀ of the equations that σ and Γ solve together.

    A sandwich stays right for a composite likelihood, and carries σ's error into Γ's. The penalty's curvature is
    in B as well as in A, as a prior's would be: an entry that the data say nothing about must not look certain.
    """
    mean, logit, y_continuous, y_binary = data
    size, continuous = len(gamma), len(sigma)
    rows, columns = torch.tril_indices(size, size, -1)

    def symmetric(entries: Tensor) -> Tensor:
        lower = entries.new_zeros(*entries.shape[:-1], size, size)
        lower[..., rows, columns] = entries
        return lower + lower.mT

    sigma, entries, identity = sigma.clone().requires_grad_(), gamma[rows, columns].requires_grad_(), torch.eye(size)
    copies = entries.expand(len(mean), -1)  # one for each patient, so that one backward gives every patient's score
    loss = copula_nll(log_ndtr2, mean, logit, y_continuous, y_binary, sigma, identity + symmetric(copies)).sum()
    (scores,) = torch.autograd.grad(loss, copies, create_graph=True)
    spreads = torch.where(y_continuous.isnan(), 0, sigma**2 - (y_continuous - mean).nan_to_num() ** 2)
    equations = torch.cat([spreads, scores], 1)
    slopes = gamma.new_empty(equations.shape[1], equations.shape[1])
    for i, total in enumerate(equations.sum(0)):
        slopes[i] = torch.cat(torch.autograd.grad(total, (sigma, entries), retain_graph=True, materialize_grads=True))

    precision = gamma.inverse()
    upper, lower = precision[rows], precision[columns]
    curvature = upper[:, rows] * lower[:, columns] + upper[:, columns] * lower[:, rows]
    prior = torch.block_diag(gamma.new_zeros(continuous, continuous), 2 * penalty * curvature)  # of −log det Γ
    bread, singular = torch.linalg.inv_ex(prior + slopes)
    errors = (bread @ (equations.detach().T @ equations.detach() + prior) @ bread.T).diagonal().sqrt()
    errors = torch.where(singular != 0, torch.inf, errors)
    return errors[:continuous], symmetric(errors[continuous:])
