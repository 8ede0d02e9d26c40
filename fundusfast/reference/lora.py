"""A linear layer with LoRA on some of its output's equal parts, and the leaves of its fused form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference.layers import Linear, Lora


def lora_linear(x: Tensor, layer: Linear) -> Tensor:
    """x Wᵀ + b, plus the LoRA terms, with every weight rounded to x's dtype."""
    weight, bias, lora = layer
    out = F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))
    if lora is None:
        return out
    pieces, a, b = list(out.split(lora.b.shape[1], dim=-1)), lora.a.to(x.dtype), lora.b.to(x.dtype)
    for j, part in enumerate(lora.parts):
        kept = x if lora.keep is None else x * lora.keep[j]
        pieces[part] = pieces[part] + F.linear(F.linear(kept, a[j]) * lora.scale, b[j])
    return torch.cat(pieces, dim=-1) if len(pieces) > 1 else pieces[0]


def add_low_rank(
    out: Tensor | None,
    x: Tensor,
    down: Tensor,
    up: Tensor | None,
    scale: float,
    keep_x: Tensor | None = None,
    keep_out: Tensor | None = None,
) -> Tensor:
    """Leaf: thin = scale · (x ⊙ keep_x) downᵀ; out += (thin upᵀ) ⊙ keep_out, in place. Returns thin.

    out (G, M, N); x (G, M, K); down (G, R, K); up (G, N, R). Groups of `x` or `out` may share memory.
    Without `out`, it only projects down.
    """
    down = down.to(x.dtype)
    thin = x.new_empty(*x.shape[:2], down.shape[1])
    for j in range(len(x)):
        thin[j].addmm_(masked(x[j], keep_x, j), down[j].T, beta=0, alpha=scale)
        if out is None or up is None:
            continue
        if keep_out is None:
            out[j].addmm_(thin[j], up[j].T.to(x.dtype))
        else:
            out[j].add_(masked(thin[j] @ up[j].T.to(x.dtype), keep_out, j))
    return thin


def masked(rows: Tensor, keep: Tensor | None, group: int) -> Tensor:
    # A CPU converts signed bytes several times as fast as booleans.
    return rows if keep is None else keep[group].reshape(rows.shape).view(torch.int8).to(rows.dtype).mul_(rows)


def extra_columns(lora: Lora | None) -> int:
    """The columns that LoRA's thin activations take beside a row, padded so that tensor cores accept the rows."""
    return 0 if lora is None else -(-lora.a.shape[0] * lora.a.shape[1] // 8) * 8


def widen_weight(weight: Tensor, lora: Lora, dtype: torch.dtype) -> Tensor:
    """Leaf: [W | B] in `dtype`, so that one product with [x | thin] includes LoRA, and nothing is merged.

    Each group's B has its own columns, and zeros in the rows of other parts.
    """
    features, (_, rows, rank) = weight.shape[1], lora.b.shape
    wide = weight.new_empty(len(weight), features + extra_columns(lora), dtype=dtype)
    wide[:, :features], wide[:, features:] = weight, 0
    for j, part in enumerate(lora.parts):
        wide.narrow(0, part * rows, rows).narrow(1, features + j * rank, rank).copy_(lora.b[j])
    return wide
