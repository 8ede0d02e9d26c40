"""`predict_joint`: what the copula says about the labels, given those that were measured."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from scipy.special import ndtri_exp
from torch import Tensor
from torch.special import log_ndtr, ndtr, ndtri

from fundusfast.copula.data import as_data
from fundusfast.errors import require
from fundusfast.ops import log_ndtr2
from fundusfast.ops.copula import as_parameters
from fundusfast.reference.copula import probit_of_logit
from fundusfast.reference.ndtr import log_phi

_NUMBERS_AT_ONCE = 2**20


@dataclass(frozen=True)
class JointPrediction:
    """Float64 tensors on the predictions' device. A label that was given comes back as it is, with no spread."""

    mean: Tensor  # (patients, continuous labels), as are the next three
    std: Tensor
    lower: Tensor
    upper: Tensor
    probability: Tensor  # (patients, binary labels)
    either: Tensor  # (patients, pairs): that at least one label of the pair is 1
    both: Tensor


def predict_joint(
    mean: Any,
    logit: Any,
    sigma: Any,
    gamma: Any,
    y_continuous: Any = None,
    y_binary: Any = None,
    level: float = 0.9,
    pairs: Sequence[tuple[int, int]] | None = None,
) -> JointPrediction:
    """Intervals and probabilities from a model's outputs and a fitted copula, given the labels that are not NaN.

    The intervals hold `level` of the probability, with equal tails. `pairs` are columns of `logit`; by default,
    each column of its first half with the same of its second, which for `OUCoViT` is a label's two eyes.
    A NaN prediction, as for an eye with no image, gives NaN wherever it is needed and changes nothing else.
    """
    device = mean.device if isinstance(mean, Tensor) else torch.device("cpu")
    mean, logit, y_continuous, y_binary = as_data(mean, logit, y_continuous, y_binary)
    sigma, gamma = (t.cpu() for t in as_parameters(sigma, gamma))
    (patients, continuous), binary = mean.shape, logit.shape[1]
    require(len(sigma) == continuous, f"sigma has {len(sigma)} entries, and mean {continuous} columns")
    require(len(gamma) == continuous + binary, f"gamma has {len(gamma)} rows for {continuous + binary} columns")
    require(0 < level < 1, f"level must be between 0 and 1, not {level}")
    if pairs is None:
        pairs = [] if binary % 2 else [(j, j + binary // 2) for j in range(binary // 2)]
    for pair in pairs:
        require(len({*pair} & {*range(binary)}) == len(pair) == 2, f"pairs must be two columns of logit, not {pair}")
    first, second = torch.tensor(pairs, dtype=torch.long).view(-1, 2).T

    probit, q = probit_of_logit(logit), (y_continuous - mean) / sigma
    latent = mean.new_zeros(4, patients, continuous)  # mean, standard deviation, lower and upper end
    chances = mean.new_empty(patients, binary + 2 * len(first))
    patterns, pattern_of = (~torch.cat([y_continuous, y_binary], 1).isnan()).unique(dim=0, return_inverse=True)
    for seen, group in zip(patterns, pattern_of.argsort().split(pattern_of.bincount().tolist()), strict=True):
        unknown = (~seen[:continuous]).nonzero().flatten()
        log_nodes, log_weight = _rule(int(seen[continuous:].sum()))
        if seen.all():  # nothing is left to integrate
            log_nodes, log_weight = log_nodes[:1], log_weight[:1]
        for rows in group.split(1 + _NUMBERS_AT_ONCE // (len(log_weight) * (len(gamma) + len(first)))):
            weight, centre, cov = _condition(gamma, seen, q[rows], probit[rows], y_binary[rows], log_nodes, log_weight)
            std = torch.where(seen, 1, cov.diagonal()).sqrt()
            latent[:, rows[:, None], unknown] = _summary(weight, centre[..., unknown], std[unknown], level)
            u = (probit[rows, None] + centre[..., continuous:]) / std[continuous:]
            u = torch.where(seen[continuous:], (y_binary[rows, None] - 0.5) * torch.inf, u)  # a given label is certain
            h, k, rho = u[..., first], u[..., second], (cov / std.outer(std))[continuous + first, continuous + second]
            each = torch.cat([log_ndtr(u).exp(), 0 - log_ndtr2(-h, -k, rho).expm1(), log_ndtr2(h, k, rho).exp()], 2)
            chances[rows] = (weight * each).sum(1) / weight.sum(1)

    anchor = torch.where(y_continuous.isnan(), mean, y_continuous)
    shift, spread, lower, upper = torch.where(anchor.isnan(), torch.nan, sigma * latent)
    parts = anchor + shift, spread, anchor + lower, anchor + upper, *chances.split([binary, len(first), len(first)], 1)
    return JointPrediction(*(part.to(device).contiguous() for part in parts))


@cache
def _rule(dimensions: int) -> tuple[Tensor, Tensor]:
    """Logs of the nodes (K, dimensions) and weights (K,) of a rule for the unit cube."""
    if dimensions == 0:
        return torch.zeros(1, 0, dtype=torch.float64), torch.zeros(1, dtype=torch.float64)
    if dimensions > 2:
        nodes = torch.quasirandom.SobolEngine(dimensions, scramble=True, seed=0).draw(4096, dtype=torch.float64)
        return nodes.clamp_min(1e-12).log(), nodes.new_zeros(4096)
    # Equal steps in Φ⁻¹ of the coordinate: the trapezoid rule, which converges geometrically on a Gaussian.
    axis = torch.linspace(-7, 7, 257 if dimensions == 1 else 51, dtype=torch.float64)
    grid = torch.cartesian_prod(*[axis] * dimensions).view(-1, dimensions)
    grid = grid[grid.norm(dim=1) <= 7]
    return log_ndtr(grid), -grid.square().sum(1) / 2


def _condition(
    gamma: Tensor, seen: Tensor, q: Tensor, probit: Tensor, y_binary: Tensor, log_nodes: Tensor, log_weight: Tensor
) -> tuple[Tensor, ...]:
    """The latent vector given the `seen` labels, as a mixture of normals with one covariance.

    Returns weights (N, K, 1), means (N, K, labels) and the covariance. A continuous label fixes its latent value.
    A binary one only bounds it, so each component takes another quantile of what is left, as in the GHK simulator.
    """
    continuous = q.shape[1]
    centre, cov = q.new_zeros(len(q), len(log_weight), len(gamma)), gamma
    log_weight, axes = log_weight.expand(len(q), -1), iter(log_nodes.T)
    for i in seen.nonzero().flatten().tolist():
        std = cov[i, i].sqrt()
        if i < continuous:
            surprise = (q[:, i, None] - centre[..., i]) / std
        else:
            sign = 2 * y_binary[:, i - continuous, None] - 1
            log_p = log_ndtr(sign * (probit[:, i - continuous, None] + centre[..., i]) / std)
            surprise = -sign * torch.from_numpy(ndtri_exp((log_p + next(axes)).numpy()))
            log_weight = log_weight + log_p
        slope = cov[i] / std
        centre, cov = centre + surprise[..., None] * slope, cov - slope.outer(slope)
    return log_weight.softmax(1)[..., None], centre, cov


def _summary(weight: Tensor, centre: Tensor, std: Tensor, level: float) -> Tensor:
    """The mean, standard deviation, and lower and upper quantiles of each column's mixture, stacked."""
    mean = (weight * centre).sum(1)
    spread = (std**2 + (weight * (centre - mean[:, None]) ** 2).sum(1)).sqrt()
    tail, ends = mean.new_tensor((1 - level) / 2), []
    for side in (1, -1):  # the upper end is the mirrored mixture's lower one
        # Newton's method from a normal's quantile, with bisection inside the bracket of Cantelli's inequality.
        end, low, high = (side * mean + steps * spread for steps in (ndtri(tail), -tail.rsqrt(), 1))
        for _ in range(60):
            z = (end[:, None] - side * centre) / std
            excess = (weight * ndtr(z)).sum(1) - tail
            if (done := excess.abs() <= 1e-9 * tail).all():
                break
            low, high = torch.where(excess < 0, end, low), torch.where(excess < 0, high, end)
            newton = end - excess * std / (weight * log_phi(z).exp()).sum(1)
            end = torch.where(done, end, torch.where((low < newton) & (newton < high), newton, (low + high) / 2))
        ends.append(side * end)
    return torch.stack([mean, spread, *ends])
