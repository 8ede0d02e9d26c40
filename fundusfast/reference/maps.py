"""What the inverted-residual block's leaves share: parts of maps (B, H, W, C), and their pending steps."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference.conv_layers import Grad, Map

aten = torch.ops.aten
PART_BYTES = 2**23


def by_parts(function: Callable[[slice], tuple[Any, ...]], like: Tensor, widest: int = 0) -> list[Any]:
    """Calls `function` on the images of `like`, and joins each of its results along the first axis.

    A CPU takes a few images at a time, by the size of `like` with `widest` channels. Their temporaries then stay in
    the cache and are reused, where whole maps would each be fresh pages. The first result is a map, or None.
    """
    images, height, width, channels = like.shape
    step = max(1, PART_BYTES // (height * width * max(channels, widest) * like.element_size()))
    if step >= images or not like.is_cpu or type(like) is not Tensor:
        return list(function(slice(None)))
    out, others = None, []
    for start in range(0, images, step):
        first, *rest = function(slice(start, start + step))
        if first is not None:
            out = first.new_empty(images, *first.shape[1:]) if out is None else out
            out[start : start + step] = first
        others.append(rest)
    return [out, *(None if column[0] is None else torch.cat(column) for column in zip(*others, strict=True))]


def normalised(x: Any, part: slice, weight: Any = None, bias: Any = None) -> Tensor:
    """With the norm's own weight and bias, unless others are given."""
    stats = x.stats if weight is None else torch.stack([x.stats[0], weight, weight, bias, x.stats[4]])
    rows, (mean, _, weight, bias, var) = long_rows(x.raw[part], stats)
    out = torch.native_batch_norm(rows, weight, bias, mean, var, False, 0.0, x.norm.eps)[0]
    return aten._unsafe_view(out, (-1, *x.raw.shape[1:]))  # autograd would bar users from writing to a view


def activated(x: Map, part: slice) -> Tensor:
    """With every pending step applied."""
    if x.stats is None:
        return x.raw[part]
    values = F.silu(normalised(x, part), inplace=True)
    return values if x.gate is None else values.mul_(per_image(x.gate[part], values))


def gradient_sums(grad: Tensor, x: Any, part: slice) -> Tensor:
    """(1, 2, C): the part's share of the gradients of the norm's weight and bias."""
    rows, (mean, rstd, weight, _, _) = long_rows(x.raw[part], x.stats)
    wanted = [False, True, True]
    sums = aten.native_batch_norm_backward(
        grad.view(rows.shape), rows, weight, None, None, mean, rstd, True, 0.0, wanted
    )
    return torch.stack(sums[1:]).view(1, 2, -1, grad.shape[3]).sum(2)


def finished(grad: Grad, part: slice) -> Tensor:
    """The gradient of the norm's input: weight / std · (grad − its mean − the normalised input · their covariance)."""
    x: Any = grad.of
    values = grad.values[part]
    scale = (x.stats[1] * x.stats[2]).to(values.dtype)  # rounded first, so that all three terms share it
    out = normalised(x, part, *(grad.sums * scale * -x.share()))
    if grad.drop is None:
        return out.addcmul_(values, scale)
    return out.addcmul_(values, scale * per_image(grad.drop.keep[part, None], out), value=grad.drop.scale)


def long_rows(raw: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Several pixels to a row, and rows of per-channel `vectors` to match.

    PyTorch's CPU norms are several times slower on rows that end in part of a vector register.
    """
    channels = raw.shape[3]
    pixels = math.gcd(raw.numel() // channels, 16 // math.gcd(channels, 16))
    return raw.view(-1, pixels * channels), vectors if pixels == 1 else vectors.repeat(1, pixels)


def per_image(rows: Tensor, like: Tensor) -> Tensor:
    """(B, C), ready to broadcast over a map."""
    return rows.to(like.dtype)[:, None, None]


def pixel_sums(x: Tensor) -> Tensor:
    """(B, C). Asking for a wider sum copies the map on a CPU, so only float16, which could overflow, does."""
    return x.sum(2, dtype=torch.float32 if x.dtype == torch.float16 else None).sum(1, dtype=wide(x.dtype))


def total(parts: Tensor) -> Tensor:
    return parts.sum(0, dtype=wide(parts.dtype))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def nchw(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def nhwc(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).contiguous()
