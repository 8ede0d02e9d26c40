"""LoRA's dropout in a block: a seed from torch's generator, and the masks that it stands for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fundusfast.errors import InputError
from fundusfast.ops.backend import leaves
from fundusfast.reference import dropout as reference
from fundusfast.reference.layers import Block, Linear, Lora


def check_rate(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1, not {dropout}")


def seeded_lora(a: Tensor, b: Tensor, scale: float, dropout: float, parts: tuple[int, ...] = (0,)) -> Lora:
    """The seed stays on the device, so a CUDA graph draws a new one at each replay."""
    check_rate(dropout)
    seed = torch.randint(2**31 - 1, (1,), dtype=torch.int32, device=a.device) if dropout else None
    return Lora(a, b, None, scale / (1 - dropout), parts, seed, dropout)


def with_masks(block: Block, rows: Sequence[int], kernel: bool, first_token: bool) -> Block:
    """`rows` is (B, T). Masks are drawn for every token, so a seed gives one result however many leave the block."""

    def masked(layer: Linear, tokens: int | None) -> Linear:
        if (lora := layer.lora) is None or lora.seed is None:
            return layer
        shape = len(lora.parts), *rows, lora.a.shape[2]
        keep = (leaves("dropout", True) if kernel else reference).draw_masks(lora.seed, shape, lora.dropout)
        return layer._replace(lora=lora._replace(keep=keep[:, :, :tokens].contiguous()))

    later = 1 if first_token else None
    qkv, proj = masked(block.qkv, None), masked(block.proj, later)
    return block._replace(qkv=qkv, proj=proj, fc1=masked(block.fc1, later), fc2=masked(block.fc2, later))
