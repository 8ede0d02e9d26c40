"""Local average pooling (LAP) into tokens."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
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


def by_product(features: Tensor, ratio: float) -> tuple[Tensor, Tensor]:
    """The same as one product with a 0/1 matrix, as the kernel takes it. It suits small maps in bfloat16 on a CPU."""
    covers = torch.from_numpy(_covers(*features.shape[2:], ratio))
    with torch.autocast("cpu", enabled=False):
        sums = torch.bmm(covers.to(features.dtype).expand(len(features), -1, -1), features.flatten(2).mT)
    area = math.prod(windows(size, ratio).kernel for size in features.shape[2:])
    tokens, total = sums.split([len(covers) - 1, 1], 1)
    return tokens / area, total[:, 0] / covers.shape[1]


@cache
def _covers(height: int, width: int, ratio: float) -> np.ndarray:
    """(tokens + 1, pixels): whether each window holds each pixel, and then a row of ones."""
    along = []
    for size in (height, width):
        kernel, stride, padding, number = windows(size, ratio)
        place = np.arange(size) + padding - stride * np.arange(number)[:, None]
        along.append((place >= 0) & (place < kernel))
    return np.vstack([np.kron(*along), np.ones(height * width, bool)])
