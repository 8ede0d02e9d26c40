"""The attention projection with LoRA, the residual and the per-eye adapter, and the leaves of its fused form.

An adapter is four tensors over E eyes, width W and D channels:
down_weight (E, W, D), down_bias (E, W), up_weight (E, D, W), up_bias (E, D).
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.errors import InputError
from fundusfast.reference.lora import add_low_rank, lora_linear


def _of_each_image(eye: Tensor, per_eye: Sequence[Tensor]) -> list[Tensor]:
    try:
        return [p.index_select(0, eye) for p in per_eye]
    except IndexError:
        raise InputError(f"eye must be between 0 and {len(per_eye[0]) - 1}") from None


def eye_adapter(hidden: Tensor, eye: Tensor, adapter: Sequence[Tensor], scale: float) -> Tensor:
    """hidden + scale · up(relu(down(hidden))), each image (B, T, D) through the adapter of its eye (B,)."""
    down_weight, down_bias, up_weight, up_bias = _of_each_image(eye, adapter)
    active = torch.baddbmm(down_bias[:, None], hidden, down_weight.mT).relu()
    return hidden + scale * torch.baddbmm(up_bias[:, None], active, up_weight.mT)


def lora_proj_adapter(
    x: Tensor,
    residual: Tensor,
    eye: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    keep: Tensor | None,
    adapter: Sequence[Tensor],
    lora_scale: float,
    adapter_scale: float,
) -> tuple[Tensor, Tensor]:
    """The residual stream after attention, without and with the adapter's term. LoRA has one group."""
    if lora_a is None or lora_b is None:
        hidden = residual + F.linear(x, weight, bias)
    else:
        hidden = residual + lora_linear(x, weight, bias, lora_a, lora_b, keep, [0], lora_scale)
    return hidden, eye_adapter(hidden, eye, adapter, adapter_scale)


def finish_projection(
    projected: Tensor,
    x: Tensor,
    residual: Tensor,
    eye: Tensor,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    keep: Tensor | None,
    adapter: Sequence[Tensor],
    lora_scale: float,
    adapter_scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Leaf: all that follows `projected` = x Wᵀ + b, which it may overwrite.

    Returns hidden and adapted (B, T, D) in the residual's dtype, then LoRA's thin activation
    (1, B·T, R) and the adapter's (B, T, W) in x's.
    """
    rows = x.flatten(0, 1)[None]
    if lora_a is None or lora_b is None:
        thin = x.new_empty(1, rows.shape[1], 0)
    else:
        keep = None if keep is None else keep.flatten(1, 2)
        thin = add_low_rank(projected.flatten(0, 1)[None], rows, lora_a, lora_b, lora_scale, keep)
    hidden = projected.to(residual.dtype).add_(residual)
    down_weight, down_bias, up_weight, up_bias = (p.to(hidden.dtype) for p in _of_each_image(eye, adapter))
    active = torch.baddbmm(down_bias[:, None], hidden, down_weight.mT).relu_()
    # The bias rides in the product as the weight of a constant unit, which saves a pass over the stream.
    up = torch.cat([up_weight.mT, up_bias[:, None]], dim=1)
    adapted = torch.baddbmm(hidden, F.pad(active, (0, 1), value=1.0), up, alpha=adapter_scale)
    return hidden, adapted, thin, active.to(x.dtype)


def adapter_backward(
    d_hidden: Tensor,
    d_adapted: Tensor,
    active: Tensor,
    eye: Tensor,
    down_weight: Tensor,
    up_weight: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Leaf: gradients of the residual, of the projection (the same, in active's dtype) and of down(hidden)."""
    down_weight, up_weight = (p.to(d_adapted.dtype) for p in _of_each_image(eye, (down_weight, up_weight)))
    d_down = (d_adapted @ up_weight).mul_(scale).mul_(active > 0)
    d_residual = torch.add(d_hidden, d_adapted).baddbmm_(d_down, down_weight)
    return d_residual, d_residual.to(active.dtype), d_down.to(active.dtype)
