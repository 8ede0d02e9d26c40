"""BatchNorm's statistics, and the two ends of a block: leaves on maps (B, H, W, C)."""

from typing import Any

import torch
from torch import Tensor

from fundusfast.reference import maps
from fundusfast.reference.conv_layers import BatchNorm, DropPath, Grad, Map


def finish(out: Map, drop: DropPath | None, skip: Tensor | None) -> Tensor:
    """The block's output: the last norm, drop-path and the skip."""
    y = maps.normalised(out, slice(None))
    y = y if drop is None else y.mul_(maps.per_image(drop.scale * drop.keep[:, None], y))
    return y if skip is None else y.add_(skip)


def finish_backward(grad: Tensor, out: Map, drop: DropPath | None) -> Grad:
    if drop is None:
        return Grad(grad, out, maps.gradient_sums(grad, out, slice(None))[0])

    def kept(part: slice) -> tuple[None, Tensor]:
        return None, maps.gradient_sums(grad[part] * maps.per_image(drop.keep[part, None], grad), out, part)

    return Grad(grad, out, drop.scale * maps.total(maps.by_parts(kept, grad)[1]), drop)


def measured(raw: Tensor, norm: Any) -> Map:
    """With the statistics of its norm, if it has one. This is where the running ones are updated."""
    if norm is None:
        return Map(raw)
    mean, var = _moments(raw) if norm.training else (norm.mean, norm.var)
    mean, var, weight, bias = (t.to(maps.wide(raw.dtype)) for t in (mean, var, norm.weight, norm.bias))
    stats = torch.stack([mean, (var + norm.eps).rsqrt(), weight, bias, var])
    track(norm, stats, raw.numel() // raw.shape[3])
    return Map(raw, norm, stats)


def track(norm: BatchNorm, stats: Tensor, count: int) -> None:
    """Moves the running statistics towards those of a batch with `count` values in each channel."""
    if norm.mean is not None and norm.var is not None and norm.batches is not None:
        mean, *_, var = stats[:, : len(norm.mean)]
        norm.mean.lerp_(mean.to(norm.mean.dtype), norm.momentum)
        norm.var.lerp_((var * (count / (count - 1))).to(norm.var.dtype), norm.momentum)
        norm.batches.add_(1)


def fold(conv: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The weight and bias of one convolution that also does the work of a norm with running statistics."""
    norm = conv.norm
    scale = norm.weight * (norm.var.to(maps.wide(dtype)) + norm.eps).rsqrt()
    return (conv.weight * scale.view(-1, 1, 1, 1)).to(dtype), (norm.bias - norm.mean * scale).to(dtype)


def _moments(raw: Tensor) -> tuple[Tensor, Tensor]:
    # The running statistics given here go unused, but their dtype becomes that of the results.
    rows, unused = maps.long_rows(raw, raw.new_zeros(2, raw.shape[3], dtype=maps.wide(raw.dtype)))
    found = torch.batch_norm_update_stats(rows, unused[0], unused[1], 0.0)
    means, variances = (t.view(-1, raw.shape[3]) for t in found)
    if len(means) == 1:
        return means[0], variances[0]
    mean = means.mean(0)
    return mean, (variances + (means - mean).square()).mean(0)
