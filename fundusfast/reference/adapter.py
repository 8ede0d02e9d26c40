"""The attention projection with LoRA, the residual and the per-eye adapter."""

import torch
from torch import Tensor

from fundusfast.errors import InputError
from fundusfast.reference.layers import Adapter, Linear
from fundusfast.reference.lora import lora_linear


def of_each_image(adapter: Adapter, dtype: torch.dtype) -> list[Tensor]:
    """The adapter's four tensors, with a row for each image."""
    try:
        return [p.to(dtype).index_select(0, adapter.eye) for p in adapter[:4]]
    except IndexError:
        raise InputError(f"eye must be between 0 and {len(adapter.down_weight) - 1}") from None


def eye_adapter(hidden: Tensor, adapter: Adapter) -> Tensor:
    """hidden + scale · up(relu(down(hidden))), each image (B, T, D) through the adapter of its eye."""
    down_weight, down_bias, up_weight, up_bias = of_each_image(adapter, hidden.dtype)
    active = torch.baddbmm(down_bias[:, None], hidden, down_weight.mT).relu()
    return hidden + adapter.scale * torch.baddbmm(up_bias[:, None], active, up_weight.mT)


def lora_proj_adapter(x: Tensor, residual: Tensor, proj: Linear, adapter: Adapter) -> tuple[Tensor, Tensor]:
    """The residual stream after attention, without and with the adapter's term."""
    hidden = residual + lora_linear(x, proj)
    return hidden, eye_adapter(hidden, adapter)
