"""Squeeze-and-excitation from C channels to R and back. `reference/excite.py` specifies the leaves."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import batch_norm, maps, pointwise, tiles
from fundusfast.kernels.maps import load_stats, load_tile, normalise, silu
from fundusfast.kernels.tiles import OPTIONS, cdiv, load_matrix, loop
from fundusfast.reference.conv_layers import Conv, Excite, Gating, Grad, Map


@maps.kernel
def _pool(
    parts: tl.tensor,
    raw: tl.tensor,
    stats: tl.tensor,
    pixels: int,
    pieces: int,
    span: int,
    C: int,
    ALIGN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reads raw; writes its part of the activated map's mean. A program owns a run."""
    image, piece, c = maps.place(tl.program_id(0), pieces, C, BLOCK)
    norm, total = load_stats(stats, c, C), tl.zeros((ROWS, BLOCK), tl.float32)
    for start in loop(piece * span * ROWS, tl.minimum((piece + 1) * span * ROWS, pixels), ROWS):
        pixel = start + tl.arange(0, ROWS)
        values = silu(normalise(load_tile(raw, image * pixels + pixel, pixel < pixels, c, C, ALIGN), norm))
        total += tl.where((pixel < pixels)[:, None], values, 0.0)
    maps.store_sums(parts + (image * pieces + piece) * C, total / pixels, c, C)


@triton.jit
def _add_up(parts: tl.tensor, pieces: int, pitch: int, c: tl.tensor, C: int) -> tl.tensor:
    total = tl.zeros((16, c.shape[0]), tl.float32)
    for start in loop(0, pieces, 16):
        piece = start + tl.arange(0, 16)[:, None]
        total += tl.load(parts + piece * pitch + c[None, :], (piece < pieces) & (c < C)[None, :], 0.0)
    return tl.sum(total, 0)


@maps.kernel
def _gate(
    parts: tl.tensor,
    gating: tl.tuple,
    excite: tl.tuple,
    pieces: int,
    R: int,
    C: int,
    BLOCK_R: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reads the parts of each mean and the weights; writes the three tensors of `gating`. A program owns an image."""
    image, r = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_R)
    products = tl.zeros((BLOCK_R, BLOCK), tl.float32)
    for start in loop(0, C, BLOCK):
        c = start + tl.arange(0, BLOCK)
        pooled = _add_up(parts + image * pieces * C, pieces, C, c, C)
        tl.store(gating[0] + image * C + c, pooled, c < C)
        products += load_matrix(excite[0], r, c, R, C, False).to(tl.float32) * pooled[None, :]
    hidden = tl.sum(products, 1) + tl.load(excite[1] + r, r < R, 0.0).to(tl.float32)
    tl.store(gating[1] + image * R + r, hidden, r < R)
    for start in loop(0, C, BLOCK):
        c = start + tl.arange(0, BLOCK)
        logit = tl.sum(load_matrix(excite[2], c, r, C, R, False).to(tl.float32) * silu(hidden)[None, :], 1)
        logit += tl.load(excite[3] + c, c < C, 0.0).to(tl.float32)
        tl.store(gating[2] + image * C + c, 1 / (1 + tl.exp(-logit)), c < C)


@maps.kernel
def _gate_backward(
    partials: tl.tensor,
    each: tl.tensor,
    d_hidden: tl.tensor,
    gating: tl.tuple,
    excite: tl.tuple,
    pixels: int,
    images: int,
    pieces: int,
    R: int,
    C: int,
    BLOCK_R: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Reads `pointwise.gated_sums` and the weights; writes d_hidden and `each` (4, B, C): the gradients of a pixel
    through the mean, of the gate's logit, and of the norm's weight and bias. A program owns an image."""
    image, r = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_R)
    sums, own = partials + image * pieces * 5 * C, each + image * C
    products = tl.zeros((BLOCK, BLOCK_R), tl.float32)
    for start in loop(0, C, BLOCK):
        c = start + tl.arange(0, BLOCK)
        gate = tl.load(gating[2] + image * C + c, c < C, 0.0)
        d_logit = _add_up(sums, pieces, 5 * C, c, C) * gate * (1 - gate)
        tl.store(own + images * C + c, d_logit, c < C)
        products += load_matrix(excite[2], c, r, C, R, False).to(tl.float32) * d_logit[:, None]
    inner = tl.sum(products, 0) * maps.silu_and_slope(tl.load(gating[1] + image * R + r, r < R, 0.0))[1]
    tl.store(d_hidden + image * R + r, inner, r < R)
    for start in loop(0, C, BLOCK):
        c = start + tl.arange(0, BLOCK)
        gate = tl.load(gating[2] + image * C + c, c < C, 0.0)
        d_pooled = tl.sum(load_matrix(excite[0], r, c, R, C, False).to(tl.float32) * inner[:, None], 0) / pixels
        tl.store(own + c, d_pooled, c < C)
        for i in tl.static_range(2):
            direct = gate * _add_up(sums + (1 + i) * C, pieces, 5 * C, c, C)
            total = direct + d_pooled * _add_up(sums + (3 + i) * C, pieces, 5 * C, c, C)
            tl.store(own + (2 + i) * images * C + c, total, c < C)


@maps.kernel
def _weight_gradients(
    each: tl.tensor,
    d_hidden: tl.tensor,
    gating: tl.tuple,
    d_down: tl.tensor,
    d_down_bias: tl.tensor,
    d_up: tl.tensor,
    totals: tl.tensor,
    images: int,
    R: int,
    C: int,
    BLOCK_R: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sums over images: writes the weights' gradients, and the `totals` of each[1:]. A program owns BLOCK channels."""
    r, c = tl.arange(0, BLOCK_R), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    down, up = tl.zeros((BLOCK_R, BLOCK), tl.float32), tl.zeros((BLOCK, BLOCK_R), tl.float32)
    bias = tl.zeros((BLOCK_R,), tl.float32)
    for image in loop(0, images):
        inner, hidden = tl.load(d_hidden + image * R + r, r < R, 0.0), tl.load(gating[1] + image * R + r, r < R, 0.0)
        down += inner[:, None] * tl.load(gating[0] + image * C + c, c < C, 0.0)[None, :]
        up += tl.load(each + (images + image) * C + c, c < C, 0.0)[:, None] * silu(hidden)[None, :]
        bias += inner
    tl.store(d_down + r[:, None] * C + c[None, :], down, (r < R)[:, None] & (c < C)[None, :])
    tl.store(d_up + c[:, None] * R + r[None, :], up, (c < C)[:, None] & (r < R)[None, :])
    tl.store(d_down_bias + r, bias, (r < R) & (tl.program_id(0) == 0))
    for i in tl.static_range(3):
        tl.store(totals + i * C + c, _add_up(each + (1 + i) * images * C, images, C, c, C), c < C)


def _constants(hidden: int, elements: int) -> dict[str, Any]:
    rows = max(32, tiles.dot_size(hidden))
    return {**OPTIONS, "BLOCK_R": rows, "BLOCK": max(1, elements // rows), "num_warps": 8}


def _weights(excite: Excite) -> tuple[Tensor, ...]:
    return tuple(t.contiguous() for t in excite)


def forward(x: Map, excite: Excite, conv: Conv) -> tuple[Map, Gating]:
    channels, (pixels, (programs, pieces, span), constants) = len(excite.up_bias), batch_norm.tiling(x.raw)
    parts = maps.floats(x.raw, len(x.raw), pieces, channels)
    tiles.launch(_pool, programs, parts, x.raw, x.stats, pixels, pieces, span, channels, **constants)
    gating = _gating(parts, excite)
    return pointwise.forward(x._replace(gate=gating.gate), *conv, inner=False), gating


def folded_(x: Tensor, terms: Tensor, excite: Excite, conv: Conv, skip: Tensor | None) -> Tensor:
    return pointwise.folded_output(Map(x, gate=_gating(terms, excite).gate), conv, skip)


def _gating(parts: Tensor, excite: Excite) -> Gating:
    (images, pieces, channels), hidden = parts.shape, len(excite.down_bias)
    gating = Gating(*(maps.floats(parts, images, size) for size in (channels, hidden, channels)))
    tiles.launch(
        _gate, images, parts, tuple(gating), _weights(excite), pieces, hidden, channels, **_constants(hidden, 8192)
    )
    return gating


def backward(
    grad: Grad, weight: Tensor, x: Map, excite: Excite, gating: Gating
) -> tuple[Grad, Tensor, tuple[Tensor, ...]]:
    partials, d_weight = pointwise.gated_sums(grad, x, weight)
    (images, pieces, _, channels), hidden = partials.shape, len(excite.down_bias)
    each, d_hidden = maps.floats(partials, 4, images, channels), maps.floats(partials, images, hidden)
    sizes = x.raw.shape[1] * x.raw.shape[2], images, pieces, hidden, channels
    operands = partials, each, d_hidden, tuple(gating), _weights(excite)
    tiles.launch(_gate_backward, images, *operands, *sizes, **_constants(hidden, 8192))

    shapes = (hidden, channels), (hidden,), (channels, hidden), (3, channels)
    *d_excite, totals = grads = [maps.floats(partials, *shape) for shape in shapes]
    constants = _constants(hidden, 2048)
    arguments = each, d_hidden, tuple(gating[:2]), *grads, images, hidden, channels
    tiles.launch(_weight_gradients, cdiv(channels, constants["BLOCK"]), *arguments, **constants)
    d_x = pointwise.gated_gradient(grad, x, weight, each[0], totals[1:])
    return Grad(d_x, sums=totals[1:]), d_weight, (*d_excite, totals[0])
