"""LoRA's thin products. The launchers are the leaves that `reference/lora.py` specifies."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.kernels.tiles import cdiv, dot, dot_size, load_matrix, narrow, project_down, store

ROWS_PER_PARTIAL = 256


def row_tiles(dtype: torch.dtype, thin: int, *widths: int) -> dict[str, Any]:
    """Tiles of the kernels that walk along rows of these widths, chosen so that no register spills.

    Float32 products take no tensor cores, and unaligned rows are loaded one element at a time, so both get
    smaller tiles. The usual case spills nothing under ptxas's own budget, which fits more programs on an SM.
    """
    columns = 64 >> ((dtype == torch.float32) + any(width % 16 for width in widths))
    options = tiles.OPTIONS | ({"maxnreg": None} if columns == 64 and thin <= 16 else {})
    return {"BLOCK_M": 16 if dtype == torch.float32 else 32, "BLOCK_N": columns, **options}


@triton.jit(do_not_specialize=["rows"])
def _add_low_rank(
    x: tl.tensor,
    down: tl.tensor,
    up: tl.tensor,
    keep_x: tl.tensor,
    keep_out: tl.tensor,
    thin: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    rows: tl.tensor,
    x_stride_group: tl.tensor,
    x_stride_row: tl.tensor,
    out_stride_group: tl.tensor,
    out_stride_row: tl.tensor,
    G: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads x, both weights and the masks; writes thin and adds to out.

    A program owns BLOCK_M rows in every group, so groups may share one `out`.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    row = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = row < rows
    r = tl.arange(0, BLOCK_R)
    dense_row = row  # in the dense (G, rows, ·) tensors
    x_rows = x + row * x_stride_row
    out_rows = row * out_stride_row
    for group in range(G):
        weight = down + group * R * K
        low = project_down(x_rows, live, keep_x, dense_row, weight, K, R, TRANSPOSED, BLOCK_N, BLOCK_R, dtype)
        low = narrow(low * scale, dtype)
        tl.store(thin + dense_row[:, None] * R + r[None, :], low, live[:, None] & (r < R)[None, :])
        if out is not None:
            for start in range(0, N, BLOCK_N):
                n = start + tl.arange(0, BLOCK_N)
                inside = live[:, None] & (n < N)[None, :]
                tile = load_matrix(up + group * N * R, r, n, R, N, TRANSPOSED)
                update = dot(low, tile, tl.zeros((BLOCK_M, BLOCK_N), tl.float32), dtype)
                if keep_out is not None:
                    kept = tl.load(keep_out + dense_row[:, None] * N + n[None, :], inside, 0)
                    update = tl.where(kept != 0, update, 0.0)
                pointers = out + out_rows[:, None] + n[None, :]
                store(pointers, tl.load(pointers, inside, 0.0).to(tl.float32) + update, inside)
            tl.debug_barrier()  # the next group may read what other threads have just written
        dense_row += rows
        x_rows += x_stride_group
        out_rows += out_stride_group


@triton.jit(do_not_specialize=["groups", "rows"])
def _thin_product(
    thin: tl.tensor,
    wide: tl.tensor,
    keep: tl.tensor,
    partials: tl.tensor,
    groups: tl.tensor,
    rows: tl.tensor,
    stride_group: tl.tensor,
    stride_row: tl.tensor,
    N: tl.constexpr,
    R: tl.constexpr,
    SUMS: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads thin, wide and the mask; writes partials (chunks, G, R + SUMS, N), which the launcher adds up.

    A program owns BLOCK_N columns of one group over CHUNK rows. With no atomics, results are reproducible.
    """
    n = tl.program_id(0) % tl.cdiv(N, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N)
    partial = (tl.program_id(0) // tl.cdiv(N, BLOCK_N)).to(tl.int64)
    group = partial % groups
    r = tl.arange(0, BLOCK_R)
    total = tl.zeros((BLOCK_R, BLOCK_N), tl.float32)
    sums = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, CHUNK, BLOCK_M):
        row = partial // groups * CHUNK + start + tl.arange(0, BLOCK_M)
        dense_row = group * rows + row
        inside = (row < rows)[:, None] & (n < N)[None, :]
        tile = tl.load(wide + group * stride_group + row[:, None] * stride_row + n[None, :], inside, 0.0)
        if keep is not None:
            kept = tl.load(keep + dense_row[:, None] * N + n[None, :], inside, 0)
            tile = tl.where(kept != 0, tile.to(tl.float32), 0.0)
        low = tl.load(thin + dense_row[None, :] * R + r[:, None], (row < rows)[None, :] & (r < R)[:, None], 0.0)
        total = dot(low, tile, total, thin.dtype.element_ty)
        if SUMS:
            sums += tile.to(tl.float32)
    partials += partial * (R + SUMS) * N
    tl.store(partials + r[:, None] * N + n[None, :], total, (r < R)[:, None] & (n < N)[None, :])
    if SUMS:
        tl.store(partials + R * N + n, tl.sum(sums, 0), n < N)


def as_bytes(keep: Tensor | None) -> Tensor | None:
    return None if keep is None else keep.contiguous().view(torch.uint8)


def add_low_rank(
    out: Tensor | None,
    x: Tensor,
    down: Tensor,
    up: Tensor,
    scale: float,
    keep_x: Tensor | None = None,
    keep_out: Tensor | None = None,
) -> Tensor:
    """The rows of `x` and `out` are dense."""
    groups, rows, width = x.shape
    rank = down.shape[1]
    thin = x.new_empty(groups, rows, rank)
    # The kernel multiplies by downᵀ and upᵀ. Backward passes transposed views, which makes those dense.
    transposed = not (down.mT.is_contiguous() and up.mT.is_contiguous())
    weights = (down.contiguous(), up.contiguous()) if transposed else (down, up)
    strides = (*x.stride()[:2], *((0, 0) if out is None else out.stride()[:2]))
    sizes = {"G": groups, "K": width, "N": up.shape[1], "R": rank, "BLOCK_R": dot_size(rank)}
    blocks = row_tiles(x.dtype, rank, width, up.shape[1])
    arguments = (x, *weights, as_bytes(keep_x), as_bytes(keep_out), thin, out, scale, rows, *strides)
    programs = cdiv(rows, blocks["BLOCK_M"])
    tiles.launch(_add_low_rank, programs, *arguments, TRANSPOSED=transposed, **sizes, **blocks)
    return thin


def thin_product(thin: Tensor, wide: Tensor, keep: Tensor | None = None, sums: bool = False) -> Tensor:
    """`thin` and the rows of `wide` are dense."""
    groups, rows, width = wide.shape
    rank = thin.shape[2]
    chunks = cdiv(rows, ROWS_PER_PARTIAL)
    partials = wide.new_empty(chunks, groups, rank + sums, width, dtype=torch.float32)
    sizes = {"N": width, "R": rank, "SUMS": int(sums), "CHUNK": ROWS_PER_PARTIAL, "BLOCK_R": dot_size(rank)}
    blocks = row_tiles(thin.dtype, rank, width)
    arguments = (thin, wide, as_bytes(keep), partials, groups, rows, *wide.stride()[:2])
    programs = chunks * groups * cdiv(width, blocks["BLOCK_N"])
    tiles.launch(_thin_product, programs, *arguments, **sizes, **blocks)
    return partials[0] if chunks == 1 else partials.sum(0)
