"""Leaves for attention on (B, heads, tokens, d), for where no fused kernel runs. They work in at least float32."""

import torch
from torch import Tensor


def attend(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """softmax(q kᵀ / √d) v, and the log-sum-exp of each query's scores."""
    scores = _scores(q, k)
    return (scores.softmax(3) @ v.to(scores.dtype)).to(q.dtype), scores.logsumexp(3)


def attend_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    weights, dtype = _scores(q, k).softmax(3), q.dtype
    grad, q, k, v = (t.to(weights.dtype) for t in (grad, q, k, v))
    d_weights = grad @ v.mT
    d_scores = weights * (d_weights - (d_weights * weights).sum(3, keepdim=True)) * q.shape[3] ** -0.5
    return (d_scores @ k).to(dtype), (d_scores.mT @ q).to(dtype), (weights.mT @ grad).to(dtype)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    exact = torch.promote_types(q.dtype, torch.float32)
    return q.to(exact) @ k.to(exact).mT * q.shape[3] ** -0.5
