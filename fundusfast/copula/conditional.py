"""What the copula says about the labels, given those that were measured. In NumPy, so that exports can use it."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit, log_ndtr, ndtr, ndtri, ndtri_exp, owens_t, softmax

_NUMBERS_AT_ONCE = 2**20


class Conditional(NamedTuple):
    """The fields of `JointPrediction`."""

    mean: np.ndarray
    std: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    probability: np.ndarray
    either: np.ndarray
    both: np.ndarray


def eye_pairs(binary: int) -> list[tuple[int, int]]:
    return [] if binary % 2 else [(j, j + binary // 2) for j in range(binary // 2)]


@np.errstate(all="ignore")  # NaN stands for an absent eye, and infinity for a certain label
def conditional(
    mean: np.ndarray,
    logit: np.ndarray,
    sigma: np.ndarray,
    gamma: np.ndarray,
    y_continuous: np.ndarray,
    y_binary: np.ndarray,
    level: float,
    pairs: Sequence[tuple[int, int]],
) -> Conditional:
    """`predict_joint` on checked float64 arrays."""
    (patients, continuous), binary = mean.shape, logit.shape[1]
    first, second = np.array(pairs, int).reshape(-1, 2).T
    probit, q = np.copysign(ndtri_exp(log_expit(-np.abs(logit))), logit), (y_continuous - mean) / sigma
    latent = np.zeros((4, patients, continuous))  # mean, standard deviation, lower and upper end
    chances = np.empty((patients, binary + 2 * len(first)))
    measured = ~np.isnan(np.hstack([y_continuous, y_binary]))
    patterns, pattern_of, counts = np.unique(measured, axis=0, return_inverse=True, return_counts=True)
    for seen, group in zip(patterns, np.split(pattern_of.ravel().argsort(), counts.cumsum()), strict=False):
        unknown = np.flatnonzero(~seen[:continuous])
        log_nodes, log_weight = _rule(int(seen[continuous:].sum()))
        if seen.all():  # nothing is left to integrate
            log_nodes, log_weight = log_nodes[:1], log_weight[:1]
        at_once = 1 + _NUMBERS_AT_ONCE // (len(log_weight) * (len(gamma) + len(first)))
        for rows in np.array_split(group, math.ceil(len(group) / at_once)):
            weight, centre, cov = _condition(gamma, seen, q[rows], probit[rows], y_binary[rows], log_nodes, log_weight)
            std = np.sqrt(np.where(seen, 1, cov.diagonal()))
            latent[:, rows[:, None], unknown] = _summary(weight, centre[..., unknown], std[unknown], level)
            u = (probit[rows, None] + centre[..., continuous:]) / std[continuous:]
            u = np.where(seen[continuous:], (y_binary[rows, None] - 0.5) * np.inf, u)  # a given label is certain
            rho = (cov / np.outer(std, std))[continuous + first, continuous + second]
            each = np.concatenate([ndtr(u), *_either_and_both(u[..., first], u[..., second], rho)], 2)
            chances[rows] = (weight * each).sum(1) / (weight * np.ones_like(each)).sum(1)  # certain stays 1

    anchor = np.where(np.isnan(y_continuous), mean, y_continuous)
    shift, spread, lower, upper = np.where(np.isnan(anchor), np.nan, sigma * latent)
    by_kind = np.hsplit(chances, [binary, binary + len(first)])
    return Conditional(anchor + shift, spread, anchor + lower, anchor + upper, *by_kind)


def _either_and_both(h: np.ndarray, k: np.ndarray, rho: np.ndarray) -> list[np.ndarray]:
    """By Owen's T. Its error of 1e-16 is absolute, which suits a probability; a loss needs `log_ndtr2`."""
    p, q = ndtr(h), ndtr(k)
    h, k = (np.where(x == 0, 1e-100, x.clip(-50, 50)) for x in (h, k))
    slopes = [(b / a - rho) / np.sqrt(1 - rho**2) for a, b in ((h, k), (k, h))]
    both = (p + q - (h * k < 0)) / 2 - owens_t(h, slopes[0]) - owens_t(k, slopes[1])
    low, high = np.minimum(p, q), np.maximum(p, q)
    both = both.clip(np.maximum(low - (1 - high), 0), low)
    return [np.minimum(high + (low - both), 1), both]


@cache
def _rule(dimensions: int) -> tuple[np.ndarray, np.ndarray]:
    """Logs of the nodes (K, dimensions) and weights (K,) of a rule for the unit cube."""
    if dimensions == 0:
        return np.zeros((1, 0)), np.zeros(1)
    if dimensions > 2:
        from scipy.stats import qmc

        return np.log(qmc.Sobol(dimensions, seed=0).random(4096).clip(1e-12)), np.zeros(4096)
    # Equal steps in Φ⁻¹ of the coordinate: the trapezoid rule, which converges geometrically on a Gaussian.
    axis = np.linspace(-7, 7, 257 if dimensions == 1 else 51)
    grid = np.stack(np.meshgrid(*[axis] * dimensions), -1).reshape(-1, dimensions)
    grid = grid[np.linalg.norm(grid, axis=1) <= 7]
    return log_ndtr(grid), -np.square(grid).sum(1) / 2


def _condition(
    gamma: np.ndarray,
    seen: np.ndarray,
    q: np.ndarray,
    probit: np.ndarray,
    y_binary: np.ndarray,
    log_nodes: np.ndarray,
    log_weight: np.ndarray,
) -> tuple[np.ndarray, ...]:
    """The latent vector given the `seen` labels, as a mixture of normals with one covariance.

    Returns weights (N, K, 1), means (N, K, labels) and the covariance. A continuous label fixes its latent value.
    A binary one only bounds it, so each component takes another quantile of what is left, as in the GHK simulator.
    """
    continuous = q.shape[1]
    centre, cov = np.zeros((len(q), len(log_weight), len(gamma))), gamma
    log_weight, axes = np.tile(log_weight, (len(q), 1)), iter(log_nodes.T)
    for i in np.flatnonzero(seen):
        std = np.sqrt(cov[i, i])
        if i < continuous:
            surprise = (q[:, i, None] - centre[..., i]) / std
        else:
            sign = 2 * y_binary[:, i - continuous, None] - 1
            log_p = log_ndtr(sign * (probit[:, i - continuous, None] + centre[..., i]) / std)
            surprise = -sign * ndtri_exp(log_p + next(axes))
            log_weight = log_weight + log_p
        slope = cov[i] / std
        centre, cov = centre + surprise[..., None] * slope, cov - np.outer(slope, slope)
    return softmax(log_weight, 1)[..., None], centre, cov


def _summary(weight: np.ndarray, centre: np.ndarray, std: np.ndarray, level: float) -> np.ndarray:
    """The mean, standard deviation, and lower and upper quantiles of each column's mixture, stacked."""
    mean = (weight * centre).sum(1)
    spread = np.sqrt(std**2 + (weight * (centre - mean[:, None]) ** 2).sum(1))
    tail, ends = (1 - level) / 2, []
    for side in (1, -1):  # the upper end is the mirrored mixture's lower one
        # Newton's method from a normal's quantile, with bisection inside the bracket of Cantelli's inequality.
        end, low, high = (side * mean + steps * spread for steps in (ndtri(tail), -(tail**-0.5), 1))
        for _ in range(60):
            z = (end[:, None] - side * centre) / std
            excess = (weight * ndtr(z)).sum(1) - tail
            if (done := np.abs(excess) <= 1e-9 * tail).all():
                break
            low, high = np.where(excess < 0, end, low), np.where(excess < 0, high, end)
            newton = end - excess * std * math.sqrt(2 * math.pi) / (weight * np.exp(-z * z / 2)).sum(1)
            end = np.where(done, end, np.where((low < newton) & (newton < high), newton, (low + high) / 2))
        ends.append(side * end)
    return np.stack([mean, spread, *ends])
