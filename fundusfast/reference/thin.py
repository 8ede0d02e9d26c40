"""The gradients of low-rank weights: products of a thin and a wide matrix over all of a batch's rows."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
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
    return torch.cat([(t.to(dtype) * p.scale).flatten() for p in products for t in _results(p, dtype)])


def _results(product: Product, exact: torch.dtype) -> list[Tensor]:
    thin, wide, up, _, keep, eye, eyes, stats, norm = product
    if norm is not None:  # the affine map of float16 rows is one pass; no value comes near its range
        wide = torch.addcmul(norm.bias.to(wide.dtype), wide, norm.weight.to(wide.dtype))
    wide = wide.to(thin.dtype)
    if eye is None:
        if keep is None:
            weight = (thin.mT.flatten(0, 1) @ wide).unflatten(0, (len(thin), -1))
        else:
            weight = torch.stack([t.T @ masked(wide, keep, j) for j, t in enumerate(thin)])
        return [weight.mT if up else weight]
    owner = (eye == torch.arange(eyes, device=eye.device)[:, None]).to(thin.dtype)
    owner = owner.repeat_interleave(len(wide) // max(len(eye), 1), dim=1)
    owned = (owner[:, None] * thin[0].T).to(exact)
    if up:
        both = torch.cat([owned.to(thin.dtype), owner[:, None]], 1).flatten(0, 1) @ wide
        both = both.unflatten(0, (eyes, -1))
        return [both[:, :-1].mT, both[:, -1]]
    weight = (owned if stats is None else owned * stats[1]).to(thin.dtype) @ wide
    return [weight if stats is None else weight + (owned @ stats[0])[..., None], owned.sum(2)]
