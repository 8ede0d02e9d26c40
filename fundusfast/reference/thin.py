"""The gradients of low-rank weights: products of a thin and a wide matrix over all of a batch's rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference.layers import Norm
from fundusfast.reference.lora import masked


class Product(NamedTuple):
    """scale · thin[g]ᵀ (wide ⊙ keep[g]) for each group g: a weight's gradient (G, R, N), or (G, N, R) if `up`.

    With `eye`, there is a result for each of `eyes` eyes instead, over the rows of its images, and the bias's
    gradient follows the weight's. Saved normalised rows can stand for `wide`: `stats` then undoes the
    normalisation, or `norm` completes it.
    """

    thin: Tensor  # (G, M, R)
    wide: Tensor  # (M, N)
    up: bool = False
    scale: float = 1.0
    keep: Tensor | None = None
    eye: Tensor | None = None
    eyes: int = 0
    stats: Tensor | None = None  # (2, M): mean and standard deviation
    norm: Norm | None = None


def thin_products(products: Sequence[Product]) -> Tensor:
    """Leaf: all the results, flattened and joined, in at least float32."""
    dtype = torch.promote_types(products[0].thin.dtype, torch.float32)
    results = [t if p.scale == 1 else t.to(dtype) * p.scale for p in products for t in _results(p, dtype)]
    return torch.cat([t.flatten() for t in results]).to(dtype)


def _results(product: Product, exact: torch.dtype) -> list[Tensor]:
    thin, wide, up, _, keep, eye, eyes, stats, norm = product
    if norm is not None:  # in the rows' own dtype this is one pass; no value comes near float16's range
        wide = torch.addcmul(norm.bias.to(wide.dtype), wide, norm.weight.to(wide.dtype))
    wide = wide.to(thin.dtype)
    if eye is None and keep is not None:
        weights = [t.T @ masked(wide, keep, j) for j, t in enumerate(thin)]
        return [weight.T for weight in weights] if up else weights
    if eye is None:
        weight = (thin.transpose(0, 1).flatten(1).T @ wide).unflatten(0, (len(thin), -1))
        return [weight.mT if up else weight]

    # Each eye gets its own copy of thin's columns, which is zero in the other eyes' rows.
    owner = eye[:, None, None, None] == torch.arange(eyes, device=eye.device)[:, None]
    thin = F.pad(thin, (0, 1), value=1.0) if up else thin  # a constant unit's gradient is the bias's
    owned = (thin.view(len(eye), len(wide) // max(len(eye), 1), 1, thin.shape[2]) * owner).flatten(0, 1).flatten(1).T
    if up:
        both = (owned @ wide).unflatten(0, (eyes, -1))
        return [both[:, :-1].mT, both[:, -1]]
    if stats is None:
        return [owned @ wide, owned.sum(1, dtype=exact)]
    owned = owned.to(exact)
    return [(owned * stats[1]).to(wide.dtype) @ wide + owned @ stats[0, :, None], owned.sum(1)]
