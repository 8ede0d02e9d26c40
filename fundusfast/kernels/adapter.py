"""LoRA, the residual and the per-eye adapter in one kernel each way.

The launchers are the leaves that `reference/adapter.py` specifies. Activations are dense. A tile of rows
never spans two images, so a program needs the adapter of one eye only.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.kernels.lora import as_bytes, row_tiles
from fundusfast.kernels.tiles import cdiv, dot, dot_size, load_matrix, narrow, project_down, store


@triton.jit
def _claim_rows(
    eyes: tl.tensor, tokens: tl.tensor, scale: tl.tensor, E: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's rows, which of them exist, their eye, and the adapter's scale.

    Raising on an unknown eye would need the host, so it reads adapter 0 and gets a NaN scale.
    """
    image = (tl.program_id(0) // tl.cdiv(tokens, BLOCK_M)).to(tl.int64)
    token = tl.program_id(0) % tl.cdiv(tokens, BLOCK_M) * BLOCK_M + tl.arange(0, BLOCK_M)
    eye = tl.load(eyes + image)
    known = (eye >= 0) & (eye < E)
    return (image * tokens + token, token < tokens, tl.where(known, eye, 0), tl.where(known, scale, float("nan")))


@triton.jit(do_not_specialize=["tokens"])
def _forward(
    projected: tl.tensor,
    x: tl.tensor,
    residual: tl.tensor,
    eyes: tl.tensor,
    lora_a: tl.tensor,
    lora_b: tl.tensor,
    keep: tl.tensor,
    down_weight: tl.tensor,
    down_bias: tl.tensor,
    up_weight: tl.tensor,
    up_bias: tl.tensor,
    hidden: tl.tensor,
    adapted: tl.tensor,
    thin: tl.tensor,
    active: tl.tensor,
    lora_scale: tl.tensor,
    adapter_scale: tl.tensor,
    tokens: tl.tensor,
    E: tl.constexpr,
    K: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    W: tl.constexpr,
    BLOCK_R: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads projected, x and residual once; writes hidden, adapted and the two thin activations.

    A program owns BLOCK_M tokens of one image. It reads its rows of hidden back while they are in cache.
    """
    dtype: tl.constexpr = x.dtype.element_ty
    row, live, eye, adapter_scale = _claim_rows(eyes, tokens, adapter_scale, E, BLOCK_M)
    r, w = tl.arange(0, BLOCK_R), tl.arange(0, BLOCK_W)

    if lora_a is not None:
        low = project_down(x + row * K, live, keep, row, lora_a, K, R, True, BLOCK_N, BLOCK_R, dtype)
        low = narrow(low * lora_scale, dtype)
        tl.store(thin + row[:, None] * R + r[None, :], low, live[:, None] & (r < R)[None, :])

    units = tl.zeros((BLOCK_M, BLOCK_W), tl.float32)
    for start in range(0, D, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        offsets, inside = row[:, None] * D + n[None, :], live[:, None] & (n < D)[None, :]
        stream = tl.load(projected + offsets, inside, 0.0).to(tl.float32)
        if lora_a is not None:
            stream = dot(low, load_matrix(lora_b, r, n, R, D, True), stream, dtype)
        stream += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
        store(hidden + offsets, stream, inside)
        units = dot(stream, load_matrix(down_weight + eye * W * D, n, w, D, W, True), units, dtype)
    units += tl.load(down_bias + eye * W + w, w < W, 0.0).to(tl.float32)[None, :]
    units = narrow(tl.where(units < 0, 0.0, units), dtype)  # unlike tl.maximum, this keeps a NaN
    tl.store(active + row[:, None] * W + w[None, :], units, live[:, None] & (w < W)[None, :])

    tl.debug_barrier()  # a thread may now read rows of hidden that another one wrote
    for start in range(0, D, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        offsets, inside = row[:, None] * D + n[None, :], live[:, None] & (n < D)[None, :]
        tile = load_matrix(up_weight + eye * D * W, w, n, W, D, True)
        term = dot(units, tile, tl.zeros((BLOCK_M, BLOCK_N), tl.float32), dtype)
        term += tl.load(up_bias + eye * D + n, n < D, 0.0).to(tl.float32)[None, :]
        stream = tl.load(hidden + offsets, inside, 0.0).to(tl.float32)
        store(adapted + offsets, stream + adapter_scale * term, inside)


@triton.jit(do_not_specialize=["tokens"])
def _backward(
    d_hidden: tl.tensor,
    d_adapted: tl.tensor,
    active: tl.tensor,
    eyes: tl.tensor,
    down_weight: tl.tensor,
    up_weight: tl.tensor,
    d_residual: tl.tensor,
    d_projected: tl.tensor,
    d_down: tl.tensor,
    scale: tl.tensor,
    tokens: tl.tensor,
    E: tl.constexpr,
    D: tl.constexpr,
    W: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Reads both incoming gradients; writes d_down, d_residual and, if given, its narrower copy d_projected.

    A program owns BLOCK_M tokens of one image.
    """
    dtype: tl.constexpr = active.dtype.element_ty
    row, live, eye, scale = _claim_rows(eyes, tokens, scale, E, BLOCK_M)
    w = tl.arange(0, BLOCK_W)

    up = up_weight + eye * D * W
    units = project_down(d_adapted + row * D, live, None, row, up, D, W, False, BLOCK_N, BLOCK_W, dtype)
    unit_offsets, is_unit = row[:, None] * W + w[None, :], live[:, None] & (w < W)[None, :]
    is_open = tl.load(active + unit_offsets, is_unit, 0.0).to(tl.float32) > 0
    units = narrow(tl.where(is_open, units, 0.0) * scale, dtype)
    tl.store(d_down + unit_offsets, units, is_unit)

    for start in range(0, D, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        offsets, inside = row[:, None] * D + n[None, :], live[:, None] & (n < D)[None, :]
        tile = load_matrix(down_weight + eye * W * D, w, n, W, D, False)
        grad = dot(units, tile, tl.zeros((BLOCK_M, BLOCK_N), tl.float32), dtype)
        direct = tl.load(d_hidden + offsets, inside, 0.0).to(tl.float32)
        grad += direct + tl.load(d_adapted + offsets, inside, 0.0).to(tl.float32)
        store(d_residual + offsets, grad, inside)
        if d_projected is not None:
            store(d_projected + offsets, grad, inside)


def finish_projection(
    projected: Tensor,
    x: Tensor,
    residual: Tensor,
    eye: Tensor,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    keep: Tensor | None,
    adapter: Sequence[Tensor],
    lora_scale: float,
    adapter_scale: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    images, tokens, features = x.shape
    eyes, width, channels = adapter[0].shape
    rank = 0 if lora_a is None else lora_a.shape[1]
    outputs = (
        residual.new_empty(residual.shape),
        residual.new_empty(residual.shape),
        x.new_empty(1, images * tokens, rank),
        x.new_empty(images, tokens, width),
    )
    small = [t if t is None else t.contiguous() for t in (eye, lora_a, lora_b, as_bytes(keep), *adapter)]
    sizes = {"E": eyes, "K": features, "D": channels, "R": rank, "W": width}
    blocks = {
        "BLOCK_R": dot_size(rank),
        "BLOCK_W": dot_size(width),
        **row_tiles(x.dtype, max(rank, width), features, channels),
    }
    arguments = (projected, x, residual, *small, *outputs, lora_scale, adapter_scale, tokens)
    tiles.launch(_forward, images * cdiv(tokens, blocks["BLOCK_M"]), *arguments, **sizes, **blocks)
    return outputs


def adapter_backward(
    d_hidden: Tensor,
    d_adapted: Tensor,
    active: Tensor,
    eye: Tensor,
    down_weight: Tensor,
    up_weight: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    images, tokens, channels = d_hidden.shape
    eyes, width, _ = down_weight.shape
    d_residual, d_down = d_hidden.new_empty(d_hidden.shape), active.new_empty(active.shape)
    d_projected = None if active.dtype == d_hidden.dtype else active.new_empty(d_hidden.shape)
    small = [t.contiguous() for t in (eye, down_weight, up_weight)]
    blocks = {"BLOCK_W": dot_size(width), **row_tiles(active.dtype, width, channels)}
    arguments = (d_hidden, d_adapted, active, *small, d_residual, d_projected, d_down, scale, tokens)
    programs = images * cdiv(tokens, blocks["BLOCK_M"])
    tiles.launch(_backward, programs, *arguments, E=eyes, D=channels, W=width, **blocks)
    return d_residual, d_residual if d_projected is None else d_projected, d_down
