"""What the inverted-residual block's kernels share: tiles of maps (B, H, W, C), their pending steps, and moments.

A tile is some pixels of one image by some channels. A map with ALIGN = 8 may hold zeros past its last channel, up
to a multiple of 8. Sizes are run-time values, so that one compilation serves many blocks.
"""

import inspect
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels.tiles import cdiv, load_row, narrow
from fundusfast.reference.conv_layers import BatchNorm, DropPath, Grad, Map, padded_channels

PROGRAMS = 1024  # to aim for: enough to fill the largest cards, and few enough to keep partial sums small


def kernel(function: Any) -> Any:
    """`triton.jit`, with no new compilation for an `int` that happens to be 1 or a multiple of 16."""
    sizes = [name for name, p in inspect.signature(function).parameters.items() if p.annotation is int]
    return triton.jit(function, do_not_specialize=sizes)


class Split(NamedTuple):
    """Each image's tiles are dealt into `pieces` runs of `span`. A program owns one run, for one block of channels."""

    programs: int
    pieces: int
    span: int


def split(images: int, tiles: int, blocks: int, least: int = 1) -> Split:
    span = min(tiles, max(least, cdiv(images * tiles * blocks, PROGRAMS)))
    return Split(images * cdiv(tiles, span) * blocks, cdiv(tiles, span), span)


def block_width(channels: int) -> int:
    return 32 if channels <= 32 else 64


def alignment(x: Tensor) -> int:
    return 8 if x.shape[3] % 8 == 0 else 4 if x.shape[3] % 4 == 0 else 1


def new_map(like: Tensor, height: int, width: int, channels: int, inner: bool) -> Tensor:
    return like.new_empty(like.shape[0], height, width, padded_channels(channels) if inner else channels)


def floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(shape, dtype=torch.float32)


def map_operand(x: Map) -> tuple[Any, ...]:
    return x.raw, x.stats, x.gate


def grad_operand(grad: Grad) -> tuple[Any, ...]:
    """What `load_grad` takes."""
    assert grad.of is not None
    return grad.values, grad.of.raw, grad.of.stats, grad.sums, grad.of.share(), *drop_operand(grad.drop)


def drop_operand(drop: DropPath | None) -> tuple[Tensor | None, float]:
    return (None, 1.0) if drop is None else (drop.keep.contiguous(), float(drop.scale))


def norm_operand(norm: BatchNorm) -> tuple[Any, ...]:
    running = (t if t is None or norm.training else t.contiguous() for t in (norm.mean, norm.var))
    return *running, norm.weight.contiguous(), norm.bias.contiguous(), float(norm.eps)


@triton.jit
def place(program: tl.tensor, pieces: int, channels: int, BLOCK: tl.constexpr) -> tl.tuple:
    """A program's image, its piece of that image, and its channels."""
    blocks = (channels + BLOCK - 1) // BLOCK
    run = program // blocks
    return (run // pieces).to(tl.int64), run % pieces, program % blocks * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def load_tile(x: tl.tensor, rows: tl.tensor, live: tl.tensor, c: tl.tensor, C: int, ALIGN: tl.constexpr) -> tl.tensor:
    pitch = (C + ALIGN - 1) // ALIGN * ALIGN  # written so that the compiler sees the alignment
    return tl.load(x + rows[:, None] * pitch + c[None, :], live[:, None] & (c < pitch)[None, :], 0.0).to(tl.float32)


@triton.jit
def store_tile(
    x: tl.tensor, values: tl.tensor, rows: tl.tensor, live: tl.tensor, c: tl.tensor, C: int, ALIGN: tl.constexpr
) -> tl.tensor:
    """Returns the values as they were rounded."""
    pitch = (C + ALIGN - 1) // ALIGN * ALIGN
    values = narrow(values, x.dtype.element_ty)
    tl.store(x + rows[:, None] * pitch + c[None, :], values, live[:, None] & (c < pitch)[None, :])
    return values.to(tl.float32)


@triton.jit
def load_gain(keep: tl.tensor, scale: float, image: tl.tensor) -> tl.tensor:
    """An image's factor, from a `drop_operand`."""
    return 1.0 if keep is None else tl.load(keep + image).to(tl.float32) * scale


@triton.jit
def load_stats(stats: tl.tensor, c: tl.tensor, C: int) -> tl.tuple:
    """A norm's mean, 1 / std, weight / std and bias. Their rows are padded too, and so load as vectors."""
    pitch = (C + 7) // 8 * 8
    at, inside = stats + c[None, :], c[None, :] < pitch
    mean, rstd = tl.load(at, inside, 0.0), tl.load(at + pitch, inside, 0.0)
    return mean, rstd, tl.load(at + 2 * pitch, inside, 0.0), tl.load(at + 3 * pitch, inside, 0.0)


@triton.jit
def load_running(norm: tl.tuple, c: tl.tensor, C: int) -> tl.tuple:
    """As `load_stats`, from a norm's running statistics."""
    rstd = tl.where(c[None, :] < C, 1 / tl.sqrt_rn(load_row(norm[1], c, C) + norm[4]), 0.0)
    return load_row(norm[0], c, C), rstd, rstd * load_row(norm[2], c, C), load_row(norm[3], c, C)


@triton.jit
def normalise(raw: tl.tensor, stats: tl.tuple) -> tl.tensor:
    return (raw - stats[0]) * stats[2] + stats[3]


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x / (1 + tl.exp(-x))


@triton.jit
def silu_and_slope(x: tl.tensor) -> tl.tuple:
    sigmoid = 1 / (1 + tl.exp(-x))
    return x * sigmoid, sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def load_map(
    x: tl.tuple, image: tl.tensor, rows: tl.tensor, live: tl.tensor, c: tl.tensor, C: int, ALIGN: tl.constexpr
) -> tl.tensor:
    """A tile of a `map_operand` with its pending steps applied. Dead rows need not be zero."""
    values = load_tile(x[0], rows, live, c, C, ALIGN)
    if x[1] is not None:
        values = silu(normalise(values, load_stats(x[1], c, C)))
    if x[2] is not None:
        values *= load_row(x[2] + image * C, c, C)
    return values


@triton.jit
def through_norm(
    grad: tl.tensor, raw: tl.tensor, stats: tl.tuple, sums: tl.tensor, share: float, c: tl.tensor, C: int
) -> tl.tensor:
    """The gradient of a norm's input. `share` is one over the number of values in a channel."""
    slope, offset = load_row(sums, c, C) * (stats[1] * share), load_row(sums + C, c, C) * share
    return (grad - offset - (raw - stats[0]) * slope) * stats[2]


@triton.jit
def load_grad(
    grad: tl.tuple, image: tl.tensor, rows: tl.tensor, live: tl.tensor, c: tl.tensor, C: int, ALIGN: tl.constexpr
) -> tl.tensor:
    """A finished tile of a `grad_operand`. Dead rows are zero."""
    values, raw = load_tile(grad[0], rows, live, c, C, ALIGN), load_tile(grad[1], rows, live, c, C, ALIGN)
    values *= load_gain(grad[5], grad[6], image)
    return tl.where(live[:, None], through_norm(values, raw, load_stats(grad[2], c, C), grad[3], grad[4], c, C), 0.0)


@triton.jit
def store_sums(at: tl.tensor, values: tl.tensor, c: tl.tensor, C: int) -> None:
    tl.store(at + c, tl.sum(values, 0), c < C)


@triton.jit
def no_moments(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """Each lane's count, mean and sum of squared deviations. Unlike plain sums, they survive a large mean."""
    zeros = tl.zeros((ROWS, COLUMNS), tl.float32)
    return tl.zeros((ROWS, 1), tl.float32), zeros, zeros


@triton.jit
def absorb(moments: tl.tuple, count: tl.tensor, mean: tl.tensor, squares: tl.tensor) -> tl.tuple:
    """Chan's update. A single value has a count of 1 and no squares; a count of 0 changes nothing."""
    total = moments[0] + count
    weight, step = count / tl.maximum(total, 1.0), mean - moments[1]
    return total, moments[1] + step * weight, moments[2] + squares + step * step * (weight * moments[0])


@triton.jit
def collapse(moments: tl.tuple) -> tl.tuple:
    """The lanes of each channel as one."""
    count = tl.sum(moments[0])
    mean = tl.sum(moments[1] * moments[0], 0) / count
    step = moments[1] - mean[None, :]
    return count, mean, tl.sum(moments[2] + step * step * moments[0], 0)


@triton.jit
def store_moments(partials: tl.tensor, run: tl.tensor, moments: tl.tuple, c: tl.tensor, C: int) -> None:
    """Into row `run` of (runs, 2 C + 1)."""
    count, mean, squares = collapse(moments)
    at = partials + run * (2 * C + 1)
    tl.store(at + c, mean, c < C)
    tl.store(at + C + c, squares, c < C)
    tl.store(at + 2 * C + c, count, c == 0)
