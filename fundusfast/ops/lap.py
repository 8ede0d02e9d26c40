"""Local average pooling into tokens."""

from typing import Any, Literal, overload

import torch
from torch import Tensor

from fundusfast.errors import InputError, require
from fundusfast.ops.arguments import check_tensor
from fundusfast.ops.backend import current_backend, leaves, takes_kernel
from fundusfast.ops.records import is_traced
from fundusfast.reference import lap as reference


@overload
def lap_flatten(features: Tensor, ratio: float, return_mean: Literal[False] = False) -> Tensor: ...
@overload
def lap_flatten(features: Tensor, ratio: float, return_mean: Literal[True]) -> tuple[Tensor, Tensor]: ...
def lap_flatten(features: Tensor, ratio: float, return_mean: bool = False) -> Tensor | tuple[Tensor, Tensor]:
    """Averages half-overlapping windows of a (B, C, H, W) map into row-major tokens (B, T, C).

    A window is 1 / `ratio` of the map's height and width. With `return_mean`, the same pass also
    gives the global average (B, C).
    """
    check_tensor("features", features, ("B", "C", "H", "W"), features.device)
    require(features.is_floating_point(), f"features must be floating point, not {features.dtype}")
    require(features.shape[1] * features.shape[2] * features.shape[3] > 0, "only the batch may be empty")
    if not 1 <= ratio < float("inf"):
        raise InputError(f"ratio must be at least 1, not {ratio}")
    plain = reference.by_product if _suits_product(features, ratio) else reference.lap_flatten
    tokens, mean = (_forward if takes_kernel("lap_flatten", "Triton", features) else plain)(features, ratio)
    return (tokens, mean) if return_mean else tokens


def _suits_product(features: Tensor, ratio: float) -> bool:
    """A CPU pools bfloat16 slowly, and multiplies it fast. The ratio bounds the tokens, and so the product's cost."""
    eager = current_backend() == "auto" and not is_traced(features)
    return eager and features.is_cpu and features.dtype == torch.bfloat16 and ratio <= 6 and features.numel() >= 2**18


@torch.library.custom_op("fundusfast::lap_flatten", mutates_args=())
def _forward(features: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    tokens, mean = _outputs(features, ratio)
    leaves("lap", kernel=True).lap_forward(features, tokens, mean, ratio)
    return tokens, mean


def _outputs(features: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    images, channels, height, width = features.shape
    tokens = reference.windows(height, ratio).number * reference.windows(width, ratio).number
    return features.new_empty(images, tokens, channels), features.new_empty(images, channels)


@torch.library.custom_op("fundusfast::lap_flatten_backward", mutates_args=())
def _backward(d_tokens: Tensor, d_mean: Tensor, size: list[int], channels_last: bool, ratio: float) -> Tensor:
    d_features = _gradient(d_tokens, d_mean, size, channels_last, ratio)
    leaves("lap", kernel=True).lap_backward(d_features, d_tokens, d_mean, ratio)
    return d_features


def _gradient(d_tokens: Tensor, d_mean: Tensor, size: list[int], channels_last: bool, ratio: float) -> Tensor:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    return torch.empty(size, dtype=d_mean.dtype, device=d_mean.device, memory_format=layout)


def _remember(ctx: Any, inputs: tuple[Tensor, float], output: Any) -> None:
    features, ratio = inputs
    ctx.geometry = list(features.shape), bool(features.stride(1) < features.stride(3)), ratio


def _differentiate(ctx: Any, d_tokens: Tensor, d_mean: Tensor) -> tuple[Tensor, None]:
    return _backward(d_tokens, d_mean, *ctx.geometry), None


_forward.register_fake(_outputs)
_backward.register_fake(_gradient)
_forward.register_autograd(_differentiate, setup_context=_remember)
