"""Dropout masks as a function of a seed, so that backward draws them again and nothing is saved.

Elements 2i and 2i + 1 take the low and the high half of MurmurHash3's 32-bit finaliser of seed + i · STRIDE.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

STRIDE, FIRST, SECOND = (value - 2**32 for value in (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35))  # as int32


def threshold(rate: float) -> int:
    """A half, read as int16, keeps its element if it is at least this."""
    return min(round(rate * 2**16), 2**16 - 1) - 2**15


def draw_masks(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    """Leaf: booleans, each False with chance `rate`. `seed` is one int32."""
    size = math.prod(shape)
    bits = torch.arange((size + 1) // 2, device=seed.device).int().mul_(STRIDE).add_(seed)
    for shift, factor in ((16, FIRST), (13, SECOND), (16, None)):
        bits ^= (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)  # a shift with no sign
        bits = bits if factor is None else bits.mul_(factor)
    return (bits.view(torch.int16)[:size] >= threshold(rate)).view(shape)
