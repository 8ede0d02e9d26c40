"""Dropout masks from a seed. The launcher is the leaf that `reference/dropout.py` specifies."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.reference.dropout import FIRST, SECOND, STRIDE, threshold

BLOCK = 2048


@triton.jit(do_not_specialize=["least"])
def _draw(
    keep: tl.tensor,
    seed: tl.tensor,
    size: tl.tensor,
    least: tl.tensor,
    STRIDE: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reads the seed; writes keep. A program owns BLOCK elements."""
    i = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    bits = (i >> 1).to(tl.int32) * STRIDE + tl.load(seed)
    bits = (bits ^ (bits >> 16 & 0xFFFF)) * FIRST
    bits = (bits ^ (bits >> 13 & 0x7FFFF)) * SECOND
    bits ^= bits >> 16 & 0xFFFF
    half = tl.where(i % 2 == 0, bits << 16, bits) >> 16
    tl.store(keep + i, (half >= least).to(tl.uint8), i < size)


def draw_masks(seed: Tensor, shape: Sequence[int], rate: float) -> Tensor:
    keep = seed.new_empty(shape, dtype=torch.uint8)
    constants = {"STRIDE": STRIDE, "FIRST": FIRST, "SECOND": SECOND, "BLOCK": BLOCK}
    tiles.launch(_draw, tiles.cdiv(keep.numel(), BLOCK), keep, seed, keep.numel(), threshold(rate), **constants)
    return keep.view(torch.bool)
