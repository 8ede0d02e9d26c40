"""A ViT block with LoRA and an adapter for each eye."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference.adapter import eye_adapter
from fundusfast.reference.layers import Block, Norm
from fundusfast.reference.lora import lora_linear


def vit_block(x: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    """Tokens (B, T, D), with products in `dtype`."""
    qkv = lora_linear(_norm(x, block.norm1).to(dtype), block.qkv)
    q, k, v = qkv.unflatten(2, (3, block.heads, -1)).permute(2, 0, 3, 1, 4)
    attended = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    hidden = x + _gained(lora_linear(attended, block.proj), block.gain1)
    mlp = lora_linear(F.gelu(lora_linear(_norm(hidden, block.norm2).to(dtype), block.fc1)), block.fc2)
    return (hidden if block.adapter is None else eye_adapter(hidden, block.adapter)) + _gained(mlp, block.gain2)


def _norm(x: Tensor, norm: Norm) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.bias.to(x.dtype), norm.eps)


def _gained(branch: Tensor, gain: Tensor | None) -> Tensor:
    return branch if gain is None else branch * gain
