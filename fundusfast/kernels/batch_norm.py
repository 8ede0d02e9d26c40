"""BatchNorm's statistics, and the two ends of a block. `reference/batch_norm.py` specifies the leaves."""

from typing import Any

import triton.language as tl
from torch import Tensor

from fundusfast.kernels import maps, tiles
from fundusfast.kernels.maps import absorb, collapse, load_stats, load_tile, no_moments, normalise, place, store_sums
from fundusfast.kernels.tiles import OPTIONS, cdiv, loop, store
from fundusfast.reference.conv_layers import BatchNorm, DropPath, Grad, Map, padded_channels

TILE = 2048  # elements


@maps.kernel
def _statistics(
    stats: tl.tensor,
    partials: tl.tensor,
    norm: tl.tuple,
    batches: tl.tensor,
    momentum: float,
    runs: int,
    C: int,
    ROWS: tl.constexpr,
) -> None:
    """Reads the moments in `partials`, or without them the running statistics; writes stats, and with partials
    updates the running statistics. A program owns 8 channels."""
    c = tl.program_id(0) * 8 + tl.arange(0, 8)
    if partials is None:
        mean, var = tl.load(norm[0] + c, c < C, 0.0).to(tl.float32), tl.load(norm[1] + c, c < C, 1.0).to(tl.float32)
    else:
        moments = no_moments(ROWS, 8)
        for start in loop(0, runs, ROWS):
            run = start + tl.arange(0, ROWS)[:, None]
            at, inside = partials + run * (2 * C + 1), (run < runs) & (c < C)[None, :]
            means, squares = tl.load(at + c[None, :], inside, 0.0), tl.load(at + C + c[None, :], inside, 0.0)
            moments = absorb(moments, tl.load(at + 2 * C, run < runs, 0.0), means, squares)
        count, mean, total = collapse(moments)
        var = total / count
        if batches is not None:
            old_mean, old_var = tl.load(norm[0] + c, c < C).to(tl.float32), tl.load(norm[1] + c, c < C).to(tl.float32)
            old_batches = tl.load(batches + c, c == 0)
            tl.debug_barrier()  # several threads read each of these, and one writes it
            store(norm[0] + c, old_mean + momentum * (mean - old_mean), c < C)
            store(norm[1] + c, old_var + momentum * (total / (count - 1) - old_var), c < C)
            tl.store(batches + c, old_batches + 1, c == 0)
    rstd = 1 / tl.sqrt_rn(var + norm[4])
    rows = mean, rstd, rstd * tl.load(norm[2] + c, c < C).to(tl.float32), tl.load(norm[3] + c, c < C), var
    for row in tl.static_range(5):
        tl.store(stats + row * tl.num_programs(0) * 8 + c, tl.where(c < C, rows[row].to(tl.float32), 0.0))


@maps.kernel
def _finish(
    out: tl.tensor,
    raw: tl.tensor,
    stats: tl.tensor,
    skip: tl.tensor,
    keep: tl.tensor,
    scale: float,
    pixels: int,
    pieces: int,
    span: int,
    C: int,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reads raw and skip; writes out. A program owns a run."""
    image, piece, c = place(tl.program_id(0), pieces, C, BLOCK)
    norm, gain = load_stats(stats, c, C), maps.load_gain(keep, scale, image)
    for start in loop(piece * span * ROWS, tl.minimum((piece + 1) * span * ROWS, pixels), ROWS):
        pixel = start + tl.arange(0, ROWS)
        rows, live = image * pixels + pixel, pixel < pixels
        values = normalise(load_tile(raw, rows, live, c, C, ALIGN), norm) * gain
        if skip is not None:
            values += load_tile(skip, rows, live, c, C, ALIGN)
        maps.store_tile(out, values, rows, live, c, C, ALIGN)


@maps.kernel
def _gradient_sums(
    partials: tl.tensor,
    grad: tl.tensor,
    raw: tl.tensor,
    stats: tl.tensor,
    keep: tl.tensor,
    scale: float,
    pixels: int,
    pieces: int,
    span: int,
    C: int,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reads grad and raw; writes its share of the gradients of the norm's weight and bias. A program owns a run."""
    image, piece, c = place(tl.program_id(0), pieces, C, BLOCK)
    mean, rstd, _, _ = load_stats(stats, c, C)
    d_weight, d_bias = tl.zeros((ROWS, BLOCK), tl.float32), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in loop(piece * span * ROWS, tl.minimum((piece + 1) * span * ROWS, pixels), ROWS):
        pixel = start + tl.arange(0, ROWS)
        rows, live = image * pixels + pixel, pixel < pixels
        values = load_tile(grad, rows, live, c, C, ALIGN)
        d_weight += values * (load_tile(raw, rows, live, c, C, ALIGN) - mean)
        d_bias += values
    gain = maps.load_gain(keep, scale, image)
    at = partials + (image * pieces + piece) * 2 * C
    store_sums(at, d_weight * (rstd * gain), c, C)
    store_sums(at + C, d_bias * gain, c, C)


def moments_for(like: Tensor, norm: BatchNorm | None, pieces: int, channels: int) -> Tensor | None:
    """Where a convolution leaves its output's moments, if its norm wants them."""
    return maps.floats(like, len(like) * pieces, 2 * channels + 1) if norm is not None and norm.training else None


def measured(raw: Tensor, norm: BatchNorm | None, partials: Tensor | None) -> Map:
    if norm is None:
        return Map(raw)
    channels, runs = len(norm.weight), 0 if partials is None else len(partials)
    stats = maps.floats(raw, 5, padded_channels(channels))
    arguments = stats, partials, maps.norm_operand(norm), norm.batches, float(norm.momentum), runs, channels
    tiles.launch(_statistics, cdiv(channels, 8), *arguments, ROWS=128, **OPTIONS)
    return Map(raw, norm, stats)


def tiling(raw: Tensor) -> tuple[int, maps.Split, dict[str, Any]]:
    """For an elementwise pass: an image's pixels, its runs, and the kernel's constants."""
    pixels, block = raw.shape[1] * raw.shape[2], maps.block_width(raw.shape[3])
    split = maps.split(len(raw), cdiv(pixels, TILE // block), cdiv(raw.shape[3], block), least=2)
    return pixels, split, {"ALIGN": maps.alignment(raw), "ROWS": TILE // block, "BLOCK": block, **OPTIONS}


def finish(out: Map, drop: DropPath | None, skip: Tensor | None) -> Tensor:
    y, (pixels, (programs, pieces, span), constants) = out.raw.new_empty(out.raw.shape), tiling(out.raw)
    arguments = y, out.raw, out.stats, skip, *maps.drop_operand(drop), pixels, pieces, span, y.shape[3]
    tiles.launch(_finish, programs, *arguments, **constants)
    return y


def finish_backward(grad: Tensor, out: Map, drop: DropPath | None) -> Grad:
    pixels, (programs, pieces, span), constants = tiling(grad)
    partials = maps.floats(grad, len(grad) * pieces, 2, grad.shape[3])
    arguments = partials, grad, out.raw, out.stats, *maps.drop_operand(drop), pixels, pieces, span, grad.shape[3]
    tiles.launch(_gradient_sums, programs, *arguments, **constants)
    return Grad(grad, out, partials.sum(0), drop)
