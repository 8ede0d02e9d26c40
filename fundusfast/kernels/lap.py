"""Local average pooling as a product with a 0/1 matrix that the kernels make from indices.

A tile is pixels × channels, so loads coalesce along whichever of the two is dense, and backward is the
transposed product, which needs no atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fundusfast.kernels import tiles
from fundusfast.kernels.tiles import cdiv, dot, store
from fundusfast.reference.lap import windows


@triton.jit
def _covers(
    token: tl.tensor,
    pixel: tl.tensor,
    W: tl.constexpr,
    KERNEL_Y: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    PAD_Y: tl.constexpr,
    KERNEL_X: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PAD_X: tl.constexpr,
    TOKENS_X: tl.constexpr,
) -> tl.tensor:
    """1 where the token's window holds the pixel, else 0. The two indices broadcast."""
    y = pixel // W + PAD_Y - token // TOKENS_X * STRIDE_Y
    x = pixel % W + PAD_X - token % TOKENS_X * STRIDE_X
    return ((y >= 0) & (y < KERNEL_Y) & (x >= 0) & (x < KERNEL_X)).to(tl.float32)


@triton.jit
def _forward(
    features: tl.tensor,
    tokens: tl.tensor,
    mean: tl.tensor,
    stride_image: tl.tensor,
    stride_channel: tl.tensor,
    stride_pixel: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    KERNEL_Y: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    PAD_Y: tl.constexpr,
    KERNEL_X: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PAD_X: tl.constexpr,
    TOKENS_X: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Reads features; writes tokens (B, T, C) and mean (B, C).

    A program owns BLOCK_T tokens of BLOCK_C channels of one image and reads the rows under them. The
    first token block reads every row and also owns the mean, so up to 64 tokens take a single pass.
    """
    program = tl.program_id(0)
    first = program % tl.cdiv(T, BLOCK_T) * BLOCK_T
    program //= tl.cdiv(T, BLOCK_T)
    channel = program % tl.cdiv(C, BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    image = (program // tl.cdiv(C, BLOCK_C)).to(tl.int64)
    token = first + tl.arange(0, BLOCK_T)
    columns = features + image * stride_image + channel.to(tl.int64) * stride_channel

    start = tl.maximum(first // TOKENS_X * STRIDE_Y - PAD_Y, 0) * W // BLOCK_P * BLOCK_P
    last_row = (first + BLOCK_T - 1) // TOKENS_X * STRIDE_Y - PAD_Y + KERNEL_Y
    end = tl.where(first == 0, H, tl.minimum(last_row, H)) * W
    pooled = tl.zeros((BLOCK_T, BLOCK_C), tl.float32)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    while start < end:
        pixel = tl.multiple_of(start, BLOCK_P) + tl.arange(0, BLOCK_P)
        inside = (pixel < H * W)[:, None] & (channel < C)[None, :]
        x = tl.load(columns[None, :] + pixel.to(tl.int64)[:, None] * stride_pixel, inside, 0.0)
        covers = _covers(
            token[:, None], pixel[None, :], W, KERNEL_Y, STRIDE_Y, PAD_Y, KERNEL_X, STRIDE_X, PAD_X, TOKENS_X
        )
        pooled = dot(covers, x, pooled, features.dtype.element_ty)
        total += x.to(tl.float32)
        start += BLOCK_P

    inside = (token < T)[:, None] & (channel < C)[None, :]
    store(tokens + (image * T + token)[:, None] * C + channel[None, :], pooled / (KERNEL_Y * KERNEL_X), inside)
    store(mean + image * C + channel, tl.sum(total, 0) / (H * W), (channel < C) & (first == 0))


@triton.jit
def _backward(
    d_features: tl.tensor,
    d_tokens: tl.tensor,
    d_mean: tl.tensor,
    stride_image: tl.tensor,
    stride_channel: tl.tensor,
    stride_pixel: tl.tensor,
    C: tl.constexpr,
    H: tl.constexpr,
    W: tl.constexpr,
    T: tl.constexpr,
    KERNEL_Y: tl.constexpr,
    STRIDE_Y: tl.constexpr,
    PAD_Y: tl.constexpr,
    KERNEL_X: tl.constexpr,
    STRIDE_X: tl.constexpr,
    PAD_X: tl.constexpr,
    TOKENS_X: tl.constexpr,
    BLOCK_T: tl.constexpr,
    BLOCK_P: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Reads d_tokens (B, T, C) and d_mean (B, C); writes each element of d_features once.

    A program owns BLOCK_P pixels of BLOCK_C channels of one image, and gathers from the token rows over them.
    """
    program = tl.program_id(0)
    first = program % tl.cdiv(H * W, BLOCK_P) * BLOCK_P
    program //= tl.cdiv(H * W, BLOCK_P)
    channel = program % tl.cdiv(C, BLOCK_C) * BLOCK_C + tl.arange(0, BLOCK_C)
    image = (program // tl.cdiv(C, BLOCK_C)).to(tl.int64)
    pixel = first + tl.arange(0, BLOCK_P)

    start = tl.maximum(first // W + PAD_Y - KERNEL_Y + STRIDE_Y, 0) // STRIDE_Y * TOKENS_X
    end = tl.minimum((((first + BLOCK_P - 1) // W + PAD_Y) // STRIDE_Y + 1) * TOKENS_X, T)
    total = tl.zeros((BLOCK_P, BLOCK_C), tl.float32)
    while start < end:
        token = start + tl.arange(0, BLOCK_T)
        inside = (token < end)[:, None] & (channel < C)[None, :]
        grad = tl.load(d_tokens + (image * T + token)[:, None] * C + channel[None, :], inside, 0.0)
        covers = _covers(
            token[None, :], pixel[:, None], W, KERNEL_Y, STRIDE_Y, PAD_Y, KERNEL_X, STRIDE_X, PAD_X, TOKENS_X
        )
        total = dot(covers, grad, total, d_tokens.dtype.element_ty)
        start += BLOCK_T

    from_mean = tl.load(d_mean + image * C + channel, channel < C, 0.0).to(tl.float32) / (H * W)
    columns = d_features + image * stride_image + channel.to(tl.int64) * stride_channel
    inside = (pixel < H * W)[:, None] & (channel < C)[None, :]
    pointers = columns[None, :] + pixel.to(tl.int64)[:, None] * stride_pixel
    store(pointers, total / (KERNEL_Y * KERNEL_X) + from_mean[None, :], inside)


def _geometry(features: Tensor, ratio: float) -> dict[str, int]:
    _, channels, height, width = features.shape
    y, x = windows(height, ratio), windows(width, ratio)
    sizes = {"C": channels, "H": height, "W": width, "T": y.number * x.number, "TOKENS_X": x.number}
    for axis, along in (("Y", y), ("X", x)):
        sizes |= {f"KERNEL_{axis}": along.kernel, f"STRIDE_{axis}": along.stride, f"PAD_{axis}": along.padding}
    return sizes


def lap_forward(features: Tensor, tokens: Tensor, mean: Tensor, ratio: float) -> None:
    """Fills the dense `tokens` and `mean`."""
    sizes = _geometry(features, ratio)
    flat = features.flatten(2)  # a view of NCHW and of channels-last maps
    blocks = {"BLOCK_T": min(64, tiles.dot_size(sizes["T"])), "BLOCK_P": 32, "BLOCK_C": 32}
    programs = len(flat) * cdiv(sizes["C"], blocks["BLOCK_C"]) * cdiv(sizes["T"], blocks["BLOCK_T"])
    tiles.launch(_forward, programs, flat, tokens, mean, *flat.stride(), **sizes, **blocks, **tiles.OPTIONS)


def lap_backward(d_features: Tensor, d_tokens: Tensor, d_mean: Tensor, ratio: float) -> None:
    """Fills `d_features`, which is NCHW or channels-last."""
    sizes = _geometry(d_features, ratio)
    flat = d_features.flatten(2)
    blocks = {"BLOCK_T": 16 if flat.dtype == torch.float32 else 32, "BLOCK_P": 64, "BLOCK_C": 64}
    programs = len(flat) * cdiv(sizes["C"], blocks["BLOCK_C"]) * cdiv(flat.shape[2], blocks["BLOCK_P"])
    grads = d_tokens.contiguous(), d_mean.contiguous()
    tiles.launch(_backward, programs, flat, *grads, *flat.stride(), **sizes, **blocks, **tiles.OPTIONS)
