"""Depthwise convolutions that apply the steps around them on the way. `reference/depthwise.py` specifies the leaves.

A tile is ROWS × COLUMNS pixels by BLOCK channels. Its rows are separate values, which a thread holds together, so
one load, and one SiLU, serves every row whose window covers it. Padding is a mask, and never a copy.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import batch_norm, maps, tiles
from fundusfast.kernels.maps import load_stats, load_tile, normalise, silu, store_sums, store_tile
from fundusfast.kernels.tiles import OPTIONS, cdiv, loop
from fundusfast.reference.conv_layers import BatchNorm, Conv, Grad, Map, Window

# Two channels to a thread: a 5×5 window's weights and their gradients then take 100 registers.
ROWS, COLUMNS, BLOCK = tl.constexpr(4), tl.constexpr(8), tl.constexpr(32)
LEAST_SPAN = 8  # tiles, over which a program spreads the loading of its weights and the summing of its lanes


@triton.jit
def _load_taps(weight: tl.tensor, c: tl.tensor, C: int, TAPS: tl.constexpr) -> tl.tuple:
    taps: tl.tuple = ()
    for tap in tl.static_range(TAPS):
        taps += (tl.load(weight + c[None, :] * TAPS + tap, c[None, :] < C, 0.0).to(tl.float32),)
    return taps


@maps.kernel
def _forward(
    out: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    weight: tl.tensor,
    partials: tl.tensor,
    folded: tl.tuple,
    height: int,
    width: int,
    top: int,
    left: int,
    pieces: int,
    span: int,
    C: int,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Reads x; writes out and, if given, `partials`: out's moments or, if it is folded, parts of its mean.

    A program owns a run of out.
    """
    image, piece, c = maps.place(tl.program_id(0), pieces, C, BLOCK)
    out_height, out_width = (height + STRIDE - 1) // STRIDE, (width + STRIDE - 1) // STRIDE
    across, taps = (out_width + COLUMNS - 1) // COLUMNS, _load_taps(weight, c, C, SIZE * SIZE)
    before = None if stats is None else load_stats(stats, c, C)
    after = None if folded is None else maps.load_running(folded, c, C)
    moments, pooled = maps.no_moments(COLUMNS, BLOCK), tl.zeros((COLUMNS, BLOCK), tl.float32)
    for tile in loop(piece * span, tl.minimum((piece + 1) * span, across * ((out_height + ROWS - 1) // ROWS))):
        out_y, out_x = tile // across * ROWS, tile % across * COLUMNS + tl.arange(0, COLUMNS)
        totals: tl.tuple = (tl.zeros((COLUMNS, BLOCK), tl.float32),) * ROWS
        for dx in tl.static_range(SIZE):
            in_x = out_x * STRIDE + dx - left
            column: tl.tuple = ()
            for j in tl.static_range((ROWS - 1) * STRIDE + SIZE):
                in_y = out_y * STRIDE + j - top
                live = (in_x >= 0) & (in_x < width) & ((in_y >= 0) & (in_y < height))
                value = load_tile(x, (image * height + in_y) * width + in_x, live, c, C, ALIGN)
                if stats is not None:
                    value = tl.where(live[:, None], silu(normalise(value, before)), 0.0)
                column += (value,)
            updated: tl.tuple = ()
            for row in tl.static_range(ROWS):
                total = totals[row]
                for dy in tl.static_range(SIZE):
                    total += column[row * STRIDE + dy] * taps[dy * SIZE + dx]
                updated += (total,)
            totals = updated
        for row in tl.static_range(ROWS):
            live = (out_x < out_width) & (out_y + row < out_height)
            total = totals[row] if folded is None else silu(normalise(totals[row], after))
            total = store_tile(out, total, (image * out_height + out_y + row) * out_width + out_x, live, c, C, 8)
            if folded is not None:
                pooled += tl.where(live[:, None], total, 0.0)
            elif partials is not None:
                moments = maps.absorb(moments, live[:, None].to(tl.float32), total, 0.0)
    if folded is not None:
        store_sums(partials + (image * pieces + piece) * C, pooled / (out_height * out_width), c, C)
    elif partials is not None:
        maps.store_moments(partials, image * pieces + piece, moments, c, C)


@maps.kernel
def _backward(
    out: tl.tensor,
    grad: tl.tensor,
    x: tl.tensor,
    stats: tl.tensor,
    weight: tl.tensor,
    skip: tl.tensor,
    partials: tl.tensor,
    height: int,
    width: int,
    left: int,
    pieces: int,
    span: int,
    C: int,
    TOP: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """Reads grad, x and skip; writes out, the gradient before SiLU, and `partials`: of the gradients of each tap,
    and then of the norm's weight and bias. A program owns a run of x, and gathers from every output that saw it."""
    image, piece, c = maps.place(tl.program_id(0), pieces, C, BLOCK)
    out_height, out_width = (height + STRIDE - 1) // STRIDE, (width + STRIDE - 1) // STRIDE
    across, taps = (width + COLUMNS - 1) // COLUMNS, _load_taps(weight, c, C, SIZE * SIZE)
    before: tl.tuple = None if stats is None else load_stats(stats, c, C)
    zeros = tl.zeros((COLUMNS, BLOCK), tl.float32)
    d_taps: tl.tuple = (zeros,) * (SIZE * SIZE)  # by columns of the window
    d_weight, d_bias = zeros, zeros
    for tile in loop(piece * span, tl.minimum((piece + 1) * span, across * ((height + ROWS - 1) // ROWS))):
        in_y, in_x = tile // across * ROWS, tile % across * COLUMNS + tl.arange(0, COLUMNS)
        raws: tl.tuple = ()
        values: tl.tuple = ()
        for row in tl.static_range(ROWS):
            live = (in_x < width) & (in_y + row < height)
            raw = load_tile(x, (image * height + in_y + row) * width + in_x, live, c, C, ALIGN)
            raws += (raw,)
            values += (raw if stats is None else tl.where(live[:, None], silu(normalise(raw, before)), 0.0),)

        totals: tl.tuple = (zeros,) * ROWS
        new_taps: tl.tuple = ()
        for dx in tl.static_range(SIZE):
            reach = in_x + left - dx
            column: tl.tuple = ()
            seen = (reach >= 0) & (reach % STRIDE == 0) & (reach // STRIDE < out_width)
            # Row `row` meets tap `dy` in entry row - dy + SIZE - 1. STRIDE divides in_y, so the empty ones are known.
            for j in tl.static_range(ROWS + SIZE - 1):
                if (j + TOP + SIZE - 1) % STRIDE == 0:
                    out_y = (in_y + j + TOP - SIZE + 1) // STRIDE
                    rows = (image * out_height + out_y) * out_width + reach // STRIDE
                    column += (load_tile(grad, rows, seen & ((out_y >= 0) & (out_y < out_height)), c, C, 8),)
                else:
                    column += (zeros,)
            for dy in tl.static_range(SIZE):
                d_tap = d_taps[dx * SIZE + dy]
                updated: tl.tuple = ()
                for row in tl.static_range(ROWS):
                    total = totals[row]
                    if (row + dy + TOP) % STRIDE == 0:
                        total += column[row - dy + SIZE - 1] * taps[dy * SIZE + dx]
                        d_tap += column[row - dy + SIZE - 1] * values[row]
                    updated += (total,)
                totals = updated
                new_taps += (d_tap,)
        d_taps = new_taps

        for row in tl.static_range(ROWS):
            rows, live = (image * height + in_y + row) * width + in_x, (in_x < width) & (in_y + row < height)
            total = tl.where(live[:, None], totals[row], 0.0)
            if skip is not None:
                total += load_tile(skip, rows, live, c, C, ALIGN)
            if stats is not None:
                total *= maps.silu_and_slope(normalise(raws[row], before))[1]
            total = store_tile(out, total, rows, live, c, C, ALIGN)
            if stats is not None:
                d_weight += total * (raws[row] - before[0])
                d_bias += total

    at = partials + (image * pieces + piece) * (SIZE * SIZE + 2) * C
    for tap in tl.static_range(SIZE * SIZE):
        tl.store(at + c * SIZE * SIZE + tap, tl.sum(d_taps[tap % SIZE * SIZE + tap // SIZE], 0), c < C)
    store_sums(at + SIZE * SIZE * C, d_weight if stats is None else d_weight * before[1], c, C)
    store_sums(at + (SIZE * SIZE + 1) * C, d_bias, c, C)


def _split(owned: Tensor, channels: int) -> maps.Split:
    count = cdiv(owned.shape[1], ROWS.value) * cdiv(owned.shape[2], COLUMNS.value)
    return maps.split(len(owned), count, cdiv(channels, BLOCK.value), LEAST_SPAN)


def _constants(x: Tensor, window: Window) -> dict[str, Any]:
    return {"SIZE": window.size, "STRIDE": window.stride, "ALIGN": maps.alignment(x), **OPTIONS}


def forward(x: Map, weight: Tensor, window: Window, norm: BatchNorm | None) -> Map:
    out, partials = _run(x, weight, window, norm, None)
    return batch_norm.measured(out, norm, partials)


def folded(x: Tensor, conv: Conv, window: Window) -> tuple[Tensor, Tensor]:
    return _run(Map(x), conv.weight, window, None, maps.norm_operand(conv.norm))


def _run(x: Map, weight: Tensor, window: Window, norm: BatchNorm | None, fold: Any) -> tuple[Tensor, Any]:
    (images, height, width, _), channels = x.raw.shape, len(weight)
    out = maps.new_map(x.raw, window.outputs(height), window.outputs(width), channels, inner=True)
    programs, pieces, span = _split(out, channels)
    partials = (
        maps.floats(out, images, pieces, channels) if fold else batch_norm.moments_for(out, norm, pieces, channels)
    )
    operands = out, x.raw, x.stats, weight.contiguous(), partials, fold
    sizes = height, width, window.padding(height)[0], window.padding(width)[0], pieces, span, channels
    tiles.launch(_forward, programs, *operands, *sizes, **_constants(x.raw, window))
    return out, partials


def backward(grad: Grad, x: Map, weight: Tensor, window: Window, skip: Tensor | None) -> tuple[Grad, Tensor]:
    """`grad` is finished: each of its values is read too often to finish it here."""
    (images, height, width, _), channels = x.raw.shape, len(weight)
    out, (programs, pieces, span) = x.raw.new_empty(x.raw.shape), _split(x.raw, channels)
    partials = maps.floats(out, images * pieces, window.size**2 + 2, channels)
    operands = out, grad.values, x.raw, x.stats, weight.contiguous(), skip, partials
    sizes = height, width, window.padding(width)[0], pieces, span, channels
    tiles.launch(_backward, programs, *operands, *sizes, TOP=window.padding(height)[0], **_constants(x.raw, window))
    d_weight, sums = partials.sum(0).split([window.size**2, 2])
    return Grad(out) if x.stats is None else Grad(out, x, sums), d_weight
