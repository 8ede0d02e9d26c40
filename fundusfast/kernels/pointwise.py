"""1×1 convolutions that apply the steps around them on the way. `reference/pointwise.py` specifies the leaves.

They map K channels to N. On large maps the products are thin, and their cost is the memory traffic that this saves.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import batch_norm, maps, tiles
from fundusfast.kernels.maps import load_grad, load_map, load_stats, load_tile, normalise, store_tile
from fundusfast.kernels.tiles import OPTIONS, cdiv, dot, load_matrix, load_row, loop
from fundusfast.reference.conv_layers import BatchNorm, Conv, Grad, Map


@maps.kernel
def _forward(
    out: tl.tensor,
    x: tl.tuple,
    weight: tl.tensor,
    partials: tl.tensor,
    folded: tl.tuple,
    skip: tl.tensor,
    pixels: int,
    pieces: int,
    span: int,
    K: int,
    N: int,
    SILU: tl.constexpr,
    ALIGN_K: tl.constexpr,
    ALIGN_N: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Reads x and skip; writes out, and its moments if there are `partials`. A program owns a run of out."""
    image, piece, n = maps.place(tl.program_id(0), pieces, N, BLOCK)
    moments = maps.no_moments(ROWS, BLOCK)
    for start in loop(piece * span * ROWS, tl.minimum((piece + 1) * span * ROWS, pixels), ROWS, flatten=True):
        pixel = start + tl.arange(0, ROWS)
        rows, live = image * pixels + pixel, pixel < pixels
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for first in loop(0, K, STEP):
            k = first + tl.arange(0, STEP)
            values = load_map(x, image, rows, live, k, K, ALIGN_K)
            total = dot(values, load_matrix(weight, k, n, K, N, True), total, out.dtype.element_ty)
        if folded is not None:
            total = normalise(total, maps.load_running(folded, n, N))
        if SILU:
            total = maps.silu(total)
        if skip is not None:
            total += load_tile(skip, rows, live, n, N, ALIGN_N)
        total = store_tile(out, total, rows, live, n, N, ALIGN_N)
        if partials is not None:
            moments = maps.absorb(moments, live[:, None].to(tl.float32), total, 0.0)
    if partials is not None:
        maps.store_moments(partials, image * pieces + piece, moments, n, N)


@triton.jit
def _input_gradient(
    program: tl.tensor,
    out: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    weight: tl.tensor,
    extra: tl.tuple,
    sizes: tl.tuple,
    ALIGN_K: tl.constexpr,
    ALIGN_N: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """For a run of x. If x is plain, this writes its gradient plus the skip in `extra`.

    If it is gated, its norm needs sums that depend on the gate's gradient, so it takes two passes. The first, with
    no `extra`, writes partial sums. The second is given the pooled gradient, the norm's sums and their share.
    """
    pixels, pieces, span, K, N = sizes
    image, piece, k = maps.place(program, pieces, K, BLOCK)
    sums: tl.tuple = (tl.zeros((BLOCK,), tl.float32),) * 5
    for start in loop(piece * span * ROWS, tl.minimum((piece + 1) * span * ROWS, pixels), ROWS, flatten=True):
        pixel = start + tl.arange(0, ROWS)
        rows, live = image * pixels + pixel, pixel < pixels
        total = tl.zeros((ROWS, BLOCK), tl.float32)
        for first in loop(0, N, STEP):
            n = first + tl.arange(0, STEP)
            values = load_grad(grad, image, rows, live, n, N, ALIGN_N)
            total = dot(values, load_matrix(weight, n, k, N, K, False), total, x[0].dtype.element_ty)
        if x[1] is None:
            if extra is not None:
                total += load_tile(extra, rows, live, k, K, ALIGN_K)
            store_tile(out, total, rows, live, k, K, ALIGN_K)
        else:
            raw, stats = load_tile(x[0], rows, live, k, K, ALIGN_K), load_stats(x[1], k, K)
            value, slope = maps.silu_and_slope(normalise(raw, stats))
            if extra is None:
                slope, unit = tl.where(live[:, None], slope, 0.0), (raw - stats[0]) * stats[1]
                terms = total * value, total * slope * unit, total * slope, slope * unit, slope
                sums = [sums[i] + tl.sum(terms[i], 0) for i in (0, 1, 2, 3, 4)]
            else:
                total = total * load_row(x[2] + image * K, k, K) + load_row(extra[0] + image * K, k, K)
                total = maps.through_norm(total * slope, raw, stats, extra[1], extra[2], k, K)
                store_tile(out, total, rows, live, k, K, ALIGN_K)
    if x[1] is not None and extra is None:
        for i in tl.static_range(5):
            tl.store(out + ((image * pieces + piece) * 5 + i) * K + k, sums[i], k < K)


@triton.jit
def _weight_gradient(
    program: tl.tensor,
    out: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    runs: tl.tuple,
    sizes: tl.tuple,
    ALIGN_K: tl.constexpr,
    ALIGN_N: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """For one tile of the weight, summed over a range of runs."""
    pixels, pieces, span, K, N = sizes
    blocks = (K + BLOCK - 1) // BLOCK
    n, k = program // blocks * BLOCK + tl.arange(0, BLOCK), program % blocks * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for tile in loop(runs[0] * span, runs[1] * span):
        image, pixel = tl.cast(tile // (pieces * span), tl.int64), tile % (pieces * span) * ROWS + tl.arange(0, ROWS)
        rows, live = image * pixels + pixel, pixel < pixels
        values = tl.trans(load_grad(grad, image, rows, live, n, N, ALIGN_N))
        total = dot(values, load_map(x, image, rows, live, k, K, ALIGN_K), total, x[0].dtype.element_ty)
    tl.store(out + n[:, None] * K + k[None, :], total, (n < N)[:, None] & (k < K)[None, :])


@maps.kernel
def _backward(
    weight: tl.tensor,
    d_weight: tl.tensor,
    out: tl.tensor,
    grad: tl.tuple,
    x: tl.tuple,
    extra: tl.tuple,
    runs: int,
    group: int,
    pixels: int,
    pieces: int,
    span: int,
    K: int,
    N: int,
    ALIGN_K: tl.constexpr,
    ALIGN_N: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Reads grad and x; writes out and a partial d_weight for each `group` of runs, where they are given.

    A program owns a run of out or a tile of d_weight. Those of one group are neighbours, and meet in the cache.
    """
    sizes, blocks = (pixels, pieces, span, K, N), (K + BLOCK - 1) // BLOCK
    for_weight = 0 if d_weight is None else blocks * ((N + BLOCK - 1) // BLOCK)
    crew = for_weight + (0 if out is None else group * blocks)
    index, role = tl.program_id(0) // crew, tl.program_id(0) % crew
    if role < for_weight:
        if d_weight is not None:
            own = index * group, tl.minimum((index + 1) * group, runs)
            _weight_gradient(
                role, d_weight + index.to(tl.int64) * N * K, grad, x, own, sizes, ALIGN_K, ALIGN_N, ROWS, BLOCK
            )
    elif out is not None:
        program = index * group * blocks + role - for_weight
        if program < runs * blocks:
            _input_gradient(program, out, grad, x, weight, extra, sizes, ALIGN_K, ALIGN_N, ROWS, BLOCK, STEP)


def forward(x: Map, weight: Tensor, norm: BatchNorm | None, inner: bool) -> Map:
    out, partials = _run(x, weight, inner, norm, None, None)
    return batch_norm.measured(out, norm, partials)


def folded(x: Tensor, conv: Conv) -> Tensor:
    return _run(Map(x), conv.weight, True, None, maps.norm_operand(conv.norm), None)[0]


def folded_output(x: Map, conv: Conv, skip: Tensor | None) -> Tensor:
    return _run(x, conv.weight, False, None, maps.norm_operand(conv.norm), skip)[0]


def _tiling(raw: Tensor, channels: int) -> tuple[int, maps.Split, dict[str, Any]]:
    """An image's pixels, the runs of a result with `channels`, and the tile. Float32 products take more registers."""
    rows, block, step = (32, 32, 16) if raw.dtype == torch.float32 else (64, maps.block_width(channels), 32)
    pixels = raw.shape[1] * raw.shape[2]
    split = maps.split(len(raw), cdiv(pixels, rows), cdiv(channels, block))
    shape = {"ALIGN_K": maps.alignment(raw), "ROWS": rows, "BLOCK": block, "STEP": step}
    return pixels, split, OPTIONS | shape | {"num_warps": 4 if (rows, block) == (64, 32) else 8, "num_stages": 3}


def _run(x: Map, weight: Tensor, inner: bool, norm: BatchNorm | None, fold: Any, skip: Any) -> tuple[Tensor, Any]:
    outputs, inputs = weight.shape[:2]
    pixels, (programs, pieces, span), constants = _tiling(x.raw, outputs)
    out = maps.new_map(x.raw, x.raw.shape[1], x.raw.shape[2], outputs, inner)
    partials = batch_norm.moments_for(out, norm, pieces, outputs)
    operands = out, maps.map_operand(x), weight.contiguous(), partials, fold, skip
    constants |= {"SILU": inner and fold is not None, "ALIGN_N": maps.alignment(out)}
    tiles.launch(_forward, programs, *operands, pixels, pieces, span, inputs, outputs, **constants)
    return out, partials


def backward(grad: Grad, x: Tensor, weight: Tensor, skip: Tensor | None, needs_x: bool) -> tuple[Tensor | None, Tensor]:
    d_x = x.new_empty(x.shape) if needs_x else None
    return d_x, _run_backward(d_x, grad, Map(x), weight, skip if needs_x else None, True)


def gated_sums(grad: Grad, x: Map, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The first pass for a gated x: partial sums (B, pieces, 5, K), and the weight's gradient.

    With g the gradient of the gated map, s = silu(z) and u the normalised raw x, they are of g s, g s′ u, g s′,
    s′ u and s′.
    """
    inputs = weight.shape[1]
    partials = maps.floats(x.raw, len(x.raw), _tiling(x.raw, inputs)[1].pieces, 5, inputs)
    return partials, _run_backward(partials, grad, x, weight, None, True)


def gated_gradient(grad: Grad, x: Map, weight: Tensor, d_pooled: Tensor, sums: Tensor) -> Tensor:
    """The second pass: the gradient of the raw x. Repeating the thin product costs less than storing it."""
    d_x = x.raw.new_empty(x.raw.shape)
    _run_backward(d_x, grad, x, weight, (d_pooled, sums, x.share()), False)
    return d_x


def _run_backward(out: Tensor | None, grad: Grad, x: Map, weight: Tensor, extra: Any, needs_weight: bool) -> Any:
    outputs, inputs = weight.shape[:2]
    pixels, (_, pieces, span), constants = _tiling(x.raw, inputs)
    runs, block = len(x.raw) * pieces, constants["BLOCK"]
    # A group has enough pixels that its float32 partial is small beside the maps that it reads.
    group = min(runs, cdiv(16 * min(inputs, outputs) * pieces, pixels)) if needs_weight else 1
    d_weight = maps.floats(x.raw, cdiv(runs, group), outputs, inputs) if needs_weight else None
    crew = cdiv(inputs, block) * (needs_weight * cdiv(outputs, block) + (out is not None) * group)
    operands = weight.contiguous(), d_weight, out, maps.grad_operand(grad), maps.map_operand(x), extra
    sizes = runs, group, pixels, pieces, span, inputs, outputs
    constants["ALIGN_N"] = maps.alignment(grad.values)
    tiles.launch(_backward, cdiv(runs, group) * crew, *operands, *sizes, **constants)
    return None if d_weight is None else d_weight.sum(0) if len(d_weight) > 1 else d_weight[0]
