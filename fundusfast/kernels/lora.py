"""LoRA's thin products. The launchers are the leaves that `reference/lora.py` specifies."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.kernels.tiles import cdiv, dot, dot_size, load_matrix, narrow, project_down, store
from fundusfast.reference.layers import Lora
from fundusfast.reference.lora import extra_columns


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


@triton.jit
def _widen_weight(
    out: tl.tensor,
    weight: tl.tensor,
    b: tl.tensor,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    WIDTH: tl.constexpr,
    G: tl.constexpr,
    N: tl.constexpr,
    R: tl.constexpr,
    FIRST: tl.constexpr,
    STEP: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads weight and b, whose group g belongs to part FIRST + g · STEP; writes out. A program owns one tile."""
    row = (tl.program_id(0) // tl.cdiv(WIDTH, BLOCK_N) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % tl.cdiv(WIDTH, BLOCK_N) * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    extra = tl.maximum(column - K, 0)
    in_b = (column >= K) & (extra < G * R) & (row // N == FIRST + extra // R * STEP)
    value = tl.load(weight + row * K + column, (row < ROWS) & (column < K), 0.0).to(tl.float32)
    value += tl.load(b + (extra // R * N + row % N) * R + extra % R, in_b, 0.0).to(tl.float32)
    store(out + row * WIDTH + column, value, (row < ROWS) & (column < WIDTH))


def span(groups: int, rank: int, keep: Tensor | None) -> tuple[int, int]:
    """Columns that a kernel takes at once, and how many times. Groups with no masks are as one of a larger rank."""
    return (groups * rank, 1) if keep is None and groups * rank <= 64 else (rank, groups)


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


def widen_weight(weight: Tensor, lora: Lora, dtype: torch.dtype) -> Tensor:
    (rows, features), (groups, part, rank) = weight.shape, lora.b.shape
    out = weight.new_empty(rows, features + extra_columns(lora), dtype=dtype)
    sizes = {"ROWS": rows, "K": features, "WIDTH": out.shape[1], "G": groups, "N": part, "R": rank}
    parts = {"FIRST": lora.parts[0], "STEP": lora.parts[1] - lora.parts[0] if groups > 1 else 1}
    programs, inputs = cdiv(rows, 16) * cdiv(out.shape[1], 64), (weight.contiguous(), lora.b.contiguous())
    tiles.launch(_widen_weight, programs, out, *inputs, **sizes, **parts, BLOCK_M=16, BLOCK_N=64, **tiles.OPTIONS)
    return out
