"""A linear layer with LoRA on some of its output's equal parts, and the leaves of its fused form."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    keep: Tensor | None,
    parts: Sequence[int],
    scale: float,
) -> Tensor:
    """x Wᵀ + b, plus scale · (x ⊙ keep[j]) A[j]ᵀ B[j]ᵀ on part `parts[j]` of the output's columns.

    x (..., K); weight (P·N, K); lora_a (G, R, K); lora_b (G, N, R); keep (G, ..., K), boolean.
    """
    pieces = list(F.linear(x, weight, bias).split(lora_b.shape[1], dim=-1))
    for j, part in enumerate(parts):
        kept = x if keep is None else x * keep[j]
        pieces[part] = pieces[part] + F.linear(F.linear(kept, lora_a[j]) * scale, lora_b[j])
    return torch.cat(pieces, dim=-1) if len(pieces) > 1 else pieces[0]


def add_low_rank(
    out: Tensor | None,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    scale: float,
    keep_x: Tensor | None = None,
    keep_out: Tensor | None = None,
) -> Tensor:
    """Leaf: thin = scale · (x ⊙ keep_x) downᵀ; out += (thin upᵀ) ⊙ keep_out, in place. Returns thin.

    out (G, M, N); x (G, M, K); down (G, R, K); up (G, N, R). Groups of `x` or `out` may share memory.
    """
    down, up = down.to(x.dtype), up.to(x.dtype)
    thin = x.new_empty(*x.shape[:2], down.shape[1])
    for j in range(len(x)):
        thin[j].addmm_(x[j] if keep_x is None else x[j] * keep_x[j], down[j].T, beta=0, alpha=scale)
        if out is not None and keep_out is None:
            out[j].addmm_(thin[j], up[j].T)
        elif out is not None and keep_out is not None:
            out[j].addcmul_(thin[j] @ up[j].T, keep_out[j])
    return thin


def thin_product(thin: Tensor, wide: Tensor, keep: Tensor | None = None, sums: bool = False) -> Tensor:
    """Leaf: thinᵀ (wide ⊙ keep), the gradient of a low-rank weight, in at least float32.

    thin (G, M, R); wide (G, M, N) -> (G, R, N). With `sums`, one more row holds wide's column sums.
    """
    thin = F.pad(thin, (0, 1), value=1.0) if sums else thin
    wide = wide if keep is None else wide * keep
    thin = thin.to(wide.dtype)
    # bmm would first copy a broadcast or sliced operand; mm reads it where it lies.
    if wide.is_contiguous():
        product = thin.mT @ wide
    else:
        product = torch.stack([t.T @ w for t, w in zip(thin, wide, strict=True)])
    return product.to(torch.promote_types(wide.dtype, torch.float32))
