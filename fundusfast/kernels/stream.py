"""LoRA, the residual, the per-eye adapter and LayerNorm in one kernel each way.

The launchers are the leaves that `reference/stream.py` specifies. Activations are dense. A tile of rows never spans
two images, so a program needs one eye's adapter and one row of the gain. A program walks along its rows more than
once; they come from memory the first time, and from cache after that. A part that a joint lacks is None, and is
compiled away.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.kernels.lora import as_bytes, row_tiles, span
from fundusfast.kernels.tiles import cdiv, dot, dot_size, load_matrix, load_row, narrow, project_down, store
from fundusfast.reference.lora import extra_columns
from fundusfast.reference.stream import Joint, Trace, unit_dtype


@triton.jit
def _claim_rows(tokens: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's image and tokens, their rows, and which of them exist."""
    image = (tl.program_id(0) // tl.cdiv(tokens, BLOCK_M)).to(tl.int64)
    token = tl.program_id(0) % tl.cdiv(tokens, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    return image, token, image * tokens + token, token < tokens


@triton.jit
def _claim_eye(pointer: tl.tensor, scale: tl.tensor, E: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Raising on an unknown eye would need the host, so it reads adapter 0 and gets a NaN scale."""
    eye = tl.load(pointer)
    known = (eye >= 0) & (eye < E)
    return tl.where(known, eye, 0), tl.where(known, scale, float("nan"))


@triton.jit
def _store_thin(rows: tl.tensor, live: tl.tensor, thin: tl.tensor, WIDTH: tl.constexpr) -> None:
    r = tl.arange(0, thin.shape[1])
    store(rows[:, None] + r[None, :], thin, live[:, None] & (r < WIDTH)[None, :])


@triton.jit(do_not_specialize=["tokens", "rows"])
def _forward(
    stream: tl.tensor,
    branch: tl.tensor,
    source: tl.tensor,
    hidden: tl.tensor,
    adapted: tl.tensor,
    normed: tl.tensor,
    unit: tl.tensor,
    stats: tl.tensor,
    written: tl.tensor,
    active: tl.tensor,
    read: tl.tensor,
    writer_a: tl.tensor,
    writer_keep: tl.tensor,
    down_bias: tl.tensor,
    up_bias: tl.tensor,
    norm_bias: tl.tensor,
    eps: tl.tensor,
    writer_b: tl.tensor,
    writer_scale: tl.tensor,
    gain: tl.tensor,
    eyes: tl.tensor,
    down_weight: tl.tensor,
    up_weight: tl.tensor,
    adapter_scale: tl.tensor,
    norm_weight: tl.tensor,
    reader_a: tl.tensor,
    reader_keep: tl.tensor,
    reader_scale: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    K: tl.constexpr,
    RANK: tl.constexpr,
    DTYPE: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
    GAIN_IMAGE: tl.constexpr,
    GAIN_CHANNEL: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    NORMED: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads stream, branch and source; writes hidden, adapted, normed and the trace. `adapted` may be `hidden`.

    A program owns BLOCK_M tokens of one image.
    """
    image, _, row, live = _claim_rows(tokens, BLOCK_M)
    r, w = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_W)
    if eyes is not None:
        eye, adapter_scale = _claim_eye(eyes + image, adapter_scale, E)
    if writer_a is not None:
        low = project_down(source + row * K, live, writer_keep, row, writer_a, K, R, True, BLOCK_N, BLOCK_R, DTYPE)
        low = narrow(low * writer_scale, DTYPE)
        _store_thin(written + row * R, live, low, R)

    units = tl.zeros((BLOCK_M, BLOCK_W), tl.float32)
    mean, squares = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
    for start in range(0, D, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        offsets, inside = row[:, None] * D + n[None, :], live[:, None] & (n < D)[None, :]
        x = tl.load(stream + offsets, inside, 0.0).to(tl.float32)
        if branch is not None:
            term = tl.load(branch + offsets, inside, 0.0).to(tl.float32)
            if writer_a is not None:
                term = dot(low, load_matrix(writer_b, r, n, R, D, True), term, DTYPE)
            if gain is not None:
                term *= load_row(gain + image * GAIN_IMAGE, n * GAIN_CHANNEL, D)
            x = narrow(x + term, hidden.dtype.element_ty).to(tl.float32)
            store(hidden + offsets, x, inside)
        if eyes is not None:
            units = dot(x, load_matrix(down_weight + eye * W * D, n, w, D, W, True), units, DTYPE)
        if normed is not None:  # merging each tile's mean and spread keeps the variance exact beside a large mean
            count = tl.minimum(D - start, BLOCK_N)
            centre = tl.sum(x, 1) / count
            spread = tl.where(inside, x - centre[:, None], 0.0)
            step, share = centre - mean, count / (start + count)
            mean += step * share
            squares += tl.sum(spread * spread, 1) + step * step * start * share

    if eyes is not None:
        units += load_row(down_bias + eye * W, w, W)
        units = narrow(tl.where(units < 0, 0.0, units), DTYPE)  # unlike tl.maximum, this keeps a NaN
        _store_thin(active + row * W, live, units, W)
    if normed is not None:
        std = tl.sqrt_rn(squares / D + eps)
        inverse = 1 / std
        tl.store(stats + row, mean, live)
        tl.store(stats + rows + row, std, live)

    tl.debug_barrier()  # a thread may now read what another one wrote
    for start in range(0, D, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        offsets, inside = row[:, None] * D + n[None, :], live[:, None] & (n < D)[None, :]
        x = tl.load(hidden + offsets, inside, 0.0).to(tl.float32)
        if normed is not None:
            standard = (x - mean[:, None]) * inverse[:, None]
            if unit is not None:
                store(unit + offsets, standard, inside)
            affine = standard * load_row(norm_weight, n, D) + load_row(norm_bias, n, D)
            store(normed + row[:, None] * NORMED + n[None, :], affine, inside)
        if eyes is not None:
            tile = load_matrix(up_weight + eye * D * W, w, n, W, D, True)
            term = dot(units, tile, tl.zeros((BLOCK_M, BLOCK_N), tl.float32), DTYPE)
            store(adapted + offsets, x + adapter_scale * (term + load_row(up_bias + eye * D, n, D)), inside)

    if reader_a is not None:
        tl.debug_barrier()
        own, s = normed + row * NORMED, tl.arange(0, BLOCK_S)
        for i in range(SPANS):
            weight, masks = reader_a + i * SPAN * D, row + i * rows.to(tl.int64)
            thin = reader_scale * project_down(
                own, live, reader_keep, masks, weight, D, SPAN, True, BLOCK_N, BLOCK_S, DTYPE
            )
            _store_thin(own + D + i * SPAN, live, thin, SPAN)
            column = (i * SPAN + s).to(tl.int64)[None, :]
            places = (column // RANK * rows + row[:, None]) * RANK + column % RANK
            store(read + places, thin, live[:, None] & (s < SPAN)[None, :])
        _store_thin(own + D + SPANS * SPAN, live, tl.zeros((BLOCK_M, 8), tl.float32), NORMED - D - SPANS * SPAN)


@triton.jit
def _d_standard(
    own: tl.tensor,
    row: tl.tensor,
    live: tl.tensor,
    n: tl.tensor,
    norm_weight: tl.tensor,
    reader_a: tl.tensor,
    reader_keep: tl.tensor,
    reader_scale: tl.tensor,
    rows: tl.tensor,
    DTYPE: tl.constexpr,
    D: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    BLOCK_S: tl.constexpr,
) -> tl.tensor:
    """Columns n of the gradient before the norm's affine map, from the rows `own` of d_normed."""
    inside, s = live[:, None] & (n < D)[None, :], tl.arange(0, BLOCK_S)
    grad = tl.load(own[:, None] + n[None, :], inside, 0.0).to(tl.float32)
    if reader_a is not None:
        for i in range(SPANS):
            thin = tl.load(own[:, None] + D + i * SPAN + s[None, :], live[:, None] & (s < SPAN)[None, :], 0.0)
            term = dot(thin, load_matrix(reader_a + i * SPAN * D, s, n, SPAN, D, False), tl.zeros_like(grad), DTYPE)
            if reader_keep is not None:
                masks = (row + i * rows.to(tl.int64))[:, None] * D + n[None, :]
                term = tl.where(tl.load(reader_keep + masks, inside, 0) != 0, term, 0.0)
            grad += reader_scale * term
    if norm_weight is not None:
        grad *= load_row(norm_weight, n, D)
    return grad


@triton.jit(do_not_specialize=["leading", "tokens", "rows"])
def _backward(
    d_stream: tl.tensor,
    d_normed: tl.tensor,
    unit: tl.tensor,
    stats: tl.tensor,
    active: tl.tensor,
    d_old: tl.tensor,
    d_branch: tl.tensor,
    d_units: tl.tensor,
    leading: tl.tensor,
    writer_b: tl.tensor,
    writer_scale: tl.tensor,
    gain: tl.tensor,
    eyes: tl.tensor,
    down_weight: tl.tensor,
    up_weight: tl.tensor,
    adapter_scale: tl.tensor,
    norm_weight: tl.tensor,
    reader_a: tl.tensor,
    reader_keep: tl.tensor,
    reader_scale: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    BRANCH: tl.constexpr,
    DTYPE: tl.constexpr,
    D: tl.constexpr,
    E: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
    GAIN_IMAGE: tl.constexpr,
    GAIN_CHANNEL: tl.constexpr,
    SPAN: tl.constexpr,
    SPANS: tl.constexpr,
    NORMED: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads d_stream, which has `leading` tokens an image, d_normed and the trace; writes the three gradients.

    A program owns BLOCK_M tokens of one image.
    """
    image, token, row, live = _claim_rows(tokens, BLOCK_M)
    r, w = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_W)
    direct, own = d_stream + (image * leading + token) * D, d_normed + row * NORMED
    if eyes is not None:
        eye, adapter_scale = _claim_eye(eyes + image, adapter_scale, E)
        units = project_down(direct, live, None, row, up_weight + eye * D * W, D, W, False, BLOCK_N, BLOCK_W, DTYPE)
        is_open = tl.load(active + row[:, None] * W + w[None, :], live[:, None] & (w < W)[None, :], 0.0)
        units = narrow(tl.where(is_open.to(tl.float32) > 0, units, 0.0) * adapter_scale, DTYPE)
        _store_thin(d_units + row * W, live, units, W)

    if unit is not None:
        mean, along = tl.zeros((BLOCK_M,), tl.float32), tl.zeros((BLOCK_M,), tl.float32)
        for start in range(0, D, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            grad = _d_standard(
                own,
                row,
                live,
                n,
                norm_weight,
                reader_a,
                reader_keep,
                reader_scale,
                rows,
                DTYPE,
                D,
                SPAN,
                SPANS,
                BLOCK_S,
            )
            standard = tl.load(unit + row[:, None] * D + n[None, :], live[:, None] & (n < D)[None, :], 0.0)
            mean += tl.sum(grad, 1)
            along += tl.sum(grad * standard.to(tl.float32), 1)
        mean, along, inverse = mean / D, along / D, 1 / tl.load(stats + rows + row, live, 1.0)

    low = tl.zeros((BLOCK_M, BLOCK_R), tl.float32)
    for start in range(0, D, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        offsets, inside = row[:, None] * D + n[None, :], live[:, None] & (n < D)[None, :]
        grad = _d_standard(
            own, row, live, n, norm_weight, reader_a, reader_keep, reader_scale, rows, DTYPE, D, SPAN, SPANS, BLOCK_S
        )
        if unit is not None:
            standard = tl.load(unit + offsets, inside, 0.0).to(tl.float32)
            grad = (grad - mean[:, None] - standard * along[:, None]) * inverse[:, None]
        if eyes is not None:
            grad = dot(units, load_matrix(down_weight + eye * W * D, w, n, W, D, False), grad, DTYPE)
        grad += tl.load(direct[:, None] + n[None, :], (token < leading)[:, None] & (n < D)[None, :], 0.0).to(tl.float32)
        store(d_old + offsets, grad, inside)
        if d_branch is not None:
            if gain is not None:
                grad *= load_row(gain + image * GAIN_IMAGE, n * GAIN_CHANNEL, D)
            store(d_branch + row[:, None] * BRANCH + n[None, :], grad, inside)
            if writer_b is not None:
                low = dot(grad, load_matrix(writer_b, n, r, D, R, False), low, DTYPE)
    if writer_b is not None:  # columns past the rank are zero, and fill the padding
        _store_thin(d_branch + row * BRANCH + D, live, low * writer_scale, BRANCH - D)


def add_norm(
    stream: Tensor, branch: Tensor | None, source: Tensor | None, joint: Joint, traced: bool
) -> tuple[Tensor, Tensor, Trace]:
    """An adapter needs a branch."""
    dtype, writer, _, adapter, norm, reader = joint
    rows, channels = stream.shape[0] * stream.shape[1], stream.shape[2]

    def new(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return stream.new_empty(shape, dtype=dtype)

    hidden = stream if branch is None else stream.new_empty(stream.shape)
    adapted = stream.new_empty(stream.shape) if norm is None and adapter is not None else hidden
    normed = norm and new(*stream.shape[:2], channels + extra_columns(reader))
    trace = Trace(
        new(rows, channels, dtype=unit_dtype(dtype)) if norm and traced else None,
        norm and new(2, rows, dtype=torch.float32),
        writer and new(1, rows, writer.a.shape[1]),
        adapter and new(1, rows, adapter.down_bias.shape[1]),
        reader and new(len(reader.a), rows, reader.a.shape[1]),
    )
    small = _dense(writer and writer.a, writer and as_bytes(writer.keep), adapter and adapter.down_bias)
    small += _dense(adapter and adapter.up_bias, norm and norm.bias)
    sizes = {"K": writer.a.shape[2] if writer else 0, "RANK": reader.a.shape[1] if reader else 1}
    programs, shared, constants = _describe(joint, stream.shape)
    arguments = (stream, branch, writer and source, hidden, adapted, normed, *trace, *small, norm and norm.eps, *shared)
    tiles.launch(_forward, programs, *arguments, **sizes, **constants)
    return adapted, hidden if normed is None else normed, trace


def add_norm_backward(
    d_stream: Tensor, d_normed: Tensor, joint: Joint, trace: Trace, has_branch: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    (images, leading, channels), tokens = d_stream.shape, d_normed.shape[1]
    width = channels + extra_columns(joint.writer)
    grads = (
        d_stream.new_empty(images, tokens, channels),
        d_stream.new_empty(images, tokens, width, dtype=joint.dtype) if has_branch else None,
        None if trace.active is None else torch.empty_like(trace.active),
    )
    programs, shared, constants = _describe(joint, grads[0].shape)
    arguments = (d_stream, d_normed, trace.unit, trace.stats, trace.active, *grads, leading, *shared)
    tiles.launch(_backward, programs, *arguments, BRANCH=width, **constants)
    return grads


def _dense(*values: Any) -> list[Any]:
    return [value.contiguous() if isinstance(value, Tensor) else value for value in values]


def _describe(joint: Joint, shape: torch.Size) -> tuple[int, list[Any], dict[str, Any]]:
    """The number of programs, and the arguments and constants with which both kernels end."""
    dtype, writer, gain, adapter, norm, reader = joint
    images, tokens, channels = shape
    shared = _dense(
        *((writer.b, writer.scale) if writer else [None] * 2),
        gain,
        *((adapter.eye, adapter.down_weight, adapter.up_weight, adapter.scale) if adapter else [None] * 4),
        norm and norm.weight,
        *((reader.a, as_bytes(reader.keep), reader.scale) if reader else [None] * 3),
    )
    eyes, width = adapter.down_bias.shape if adapter else (0, 0)
    rank = writer.a.shape[1] if writer else 0
    columns, spans = span(len(reader.a), reader.a.shape[1], reader.keep) if reader else (0, 0)
    unaligned = [size for size in (rank, width, columns) if size > 16 and size % 8]
    constants = {
        "DTYPE": tiles.DTYPES[dtype],
        **{"D": channels, "E": eyes, "R": rank, "W": width, "SPAN": columns, "SPANS": spans},
        "GAIN_IMAGE": 0 if gain is None or len(gain) == 1 else gain.shape[2],
        "GAIN_CHANNEL": int(gain is not None and gain.shape[2] > 1),
        "NORMED": channels + extra_columns(reader),
        **{"BLOCK_R": dot_size(rank), "BLOCK_W": dot_size(width), "BLOCK_S": dot_size(columns)},
        **row_tiles(dtype, max(rank, width, columns), channels, writer.a.shape[2] if writer else 0, *unaligned),
        **tiles.OPTIONS,  # under ptxas's own register budget, these kernels spill on sm_86
        "num_warps": 4 if max(rank, width, columns) <= 16 else 8,  # wide accumulators need more threads' registers
    }
    return images * cdiv(tokens, constants["BLOCK_M"]), [*shared, tokens, images * tokens], constants
