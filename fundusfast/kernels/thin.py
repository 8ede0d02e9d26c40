"""The gradients of low-rank weights. The launcher is the leaf that `reference/thin.py` specifies."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.kernels.lora import as_bytes, row_tiles, span
from fundusfast.kernels.tiles import cdiv, dot, dot_size, load_row, loop
from fundusfast.reference.thin import Product

ROWS_PER_PARTIAL = 512


@triton.jit(do_not_specialize=["rows", "tokens", "partial_stride"])
def _thin_product(
    thin: tl.tensor,
    wide: tl.tensor,
    keep: tl.tensor,
    eyes: tl.tensor,
    stats: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    partials: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    partial_stride: tl.tensor,
    thin_stride_group: tl.tensor,
    THIN_STRIDE: tl.constexpr,
    WIDE_STRIDE: tl.constexpr,
    G: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    UP: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads thin, wide and what modifies it; writes a row of partials for each chunk, which the launcher adds up.

    A program owns BLOCK_N columns of one group or eye over CHUNK rows. With no atomics, results are reproducible.
    """
    tile = tl.program_id(0) % tl.cdiv(N, BLOCK_N)
    group = (tl.program_id(0) // tl.cdiv(N, BLOCK_N) % G).to(tl.int64)
    chunk = (tl.program_id(0) // tl.cdiv(N, BLOCK_N) // G).to(tl.int64)
    n, r = tile * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_R)
    total = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_N) if UP else (BLOCK_R, BLOCK_M), tl.float32)
    for start in loop(0, tl.minimum(rows - chunk * CHUNK, CHUNK).to(tl.int32), BLOCK_M):
        row = chunk * CHUNK + start + tl.arange(0, BLOCK_M)
        live = row < rows
        if eyes is not None:
            live &= tl.load(eyes + row.to(tl.int32) // tokens, live, -1) == group
        inside = live[:, None] & (n < N)[None, :]
        x = tl.load(wide + row[:, None] * WIDE_STRIDE + n[None, :], inside, 0.0).to(tl.float32)
        if stats is not None:
            x = x * tl.load(stats + rows + row, live, 0.0)[:, None] + tl.load(stats + row, live, 0.0)[:, None]
        if norm_weight is not None:
            x = x * load_row(norm_weight, n, N) + load_row(norm_bias, n, N)
        if keep is not None:
            x = tl.where(tl.load(keep + (group * rows + row)[:, None] * N + n[None, :], inside, 0) != 0, x, 0.0)
        places = group * thin_stride_group + row[None, :] * THIN_STRIDE + r[:, None]
        low = tl.load(thin + places, live[None, :] & (r < R)[:, None], 0.0)
        total = dot(low, x, total, thin.dtype.element_ty)
        if eyes is not None:
            sums += x if UP else low.to(tl.float32)

    partials += chunk * partial_stride
    places = n[None, :] * R + r[:, None] if UP else r[:, None] * N + n[None, :]
    tl.store(partials + group * R * N + places, scale * total, (r < R)[:, None] & (n < N)[None, :])
    if eyes is not None:
        if UP:
            tl.store(partials + G * R * N + group * N + n, scale * tl.sum(sums, 0), n < N)
        else:
            tl.store(partials + G * R * N + group * R + r, scale * tl.sum(sums, 1), (r < R) & (tile == 0))


def thin_products(products: Sequence[Product]) -> Tensor:
    """The rows of each `thin` and `wide` are dense. One sum at the end serves all the products."""
    sizes = [_size(product) for product in products]
    chunks = cdiv(max(len(product.wide) for product in products), ROWS_PER_PARTIAL)
    partials = products[0].thin.new_empty(chunks, sum(sizes), dtype=torch.float32)
    for product, own in zip(products, partials.split(sizes, dim=1), strict=True):
        _launch(product, own)
    return partials[0] if chunks == 1 else partials.sum(0)


def _size(product: Product) -> int:
    (groups, _, rank), width = product.thin.shape, product.wide.shape[1]
    if product.eye is None:
        return groups * rank * width
    return product.eyes * (rank * width + (width if product.up else rank))


def _launch(product: Product, partials: Tensor) -> None:
    thin, wide, up, scale, keep, eye, eyes, stats, norm = product
    (groups, rows, rank), width = thin.shape, wide.shape[1]
    if not up and thin.stride(0) == rank:  # the groups lie side by side
        rank, groups = span(groups, rank, keep)
    affine = (None, None) if norm is None else (norm.weight.contiguous(), norm.bias.contiguous())
    tokens = 1 if eye is None else rows // max(len(eye), 1)
    inputs = thin, wide, as_bytes(keep), None if eye is None else eye.contiguous(), stats, *affine
    numbers = float(scale), rows, tokens, partials.stride(0), thin.stride(0) if groups > 1 else 0
    sizes = {"G": groups if eye is None else eyes, "N": width, "R": rank, "UP": up, "CHUNK": ROWS_PER_PARTIAL}
    layout = {"THIN_STRIDE": thin.stride(1), "WIDE_STRIDE": wide.stride(0), "BLOCK_R": dot_size(rank)}
    blocks = row_tiles(thin.dtype, rank, width)
    programs = len(partials) * sizes["G"] * cdiv(width, blocks["BLOCK_N"])
    tiles.launch(_thin_product, programs, *inputs, partials, *numbers, **sizes, **layout, **blocks)
