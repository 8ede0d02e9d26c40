"""Local average pooling (LAP) into tokens."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Windows(NamedTuple):
    """The pooling windows along one axis."""

    kernel: int
    stride: int
    padding: int
    number: int


def windows(size: int, ratio: float) -> Windows:
    kernel = max(1, math.floor(size / ratio + 0.5))
    stride = (kernel + 1) // 2
    missing = (stride - (size - kernel) % stride) % stride
    padding = (missing + 1) // 2
    return Windows(kernel, stride, padding, (size + 2 * padding - kernel) // stride + 1)


def lap_flatten(features: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """(B, C, H, W) -> row-major tokens (B, T, C) and the global average (B, C). Padded zeros count."""
    y, x = windows(features.shape[2], ratio), windows(features.shape[3], ratio)
    pooled = F.avg_pool2d(features, (y.kernel, x.kernel), (y.stride, x.stride), (y.padding, x.padding))
    return pooled.flatten(2).transpose(1, 2).contiguous(), features.mean((2, 3))
