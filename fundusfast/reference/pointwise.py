"""1×1 convolutions: leaves on maps (B, H, W, C)."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference import maps
from fundusfast.reference.batch_norm import fold, measured
from fundusfast.reference.conv_layers import BatchNorm, Conv, Grad, Map
from fundusfast.reference.maps import aten, nchw, nhwc


def forward(x: Map, weight: Tensor, norm: BatchNorm | None, inner: bool) -> Map:
    """An `inner` map stays within the block, so a kernel may add channels of zeros to it."""
    weight = weight.to(x.raw.dtype)
    if x.stats is None:
        return measured(convolve(x.raw, weight), norm)
    return measured(maps.by_parts(lambda part: (convolve(maps.activated(x, part), weight),), x.raw)[0], norm)


def folded(x: Tensor, conv: Conv) -> Tensor:
    """The convolution, its frozen norm and SiLU."""
    return F.silu(convolve(x, *fold(conv, x.dtype)), inplace=True)


def backward(grad: Grad, x: Tensor, weight: Tensor, skip: Tensor | None, needs_x: bool) -> tuple[Tensor | None, Tensor]:
    """Gradients of x, with `skip` added, and of the weight."""
    weight = weight.to(x.dtype)
    d_x, d_weight = maps.by_parts(
        lambda part: gradients(maps.finished(grad, part), x[part], weight, needs_x), grad.values
    )
    return d_x if d_x is None or skip is None else d_x.add_(skip), maps.total(d_weight)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return nhwc(F.conv2d(nchw(x), weight, bias))


def gradients(grad: Tensor, x: Tensor, weight: Tensor, needs_x: bool) -> tuple[Any, Tensor]:
    """Of `convolve`. The weight's has a leading axis, for the parts."""
    plain = None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1
    d_x, d_weight, _ = aten.convolution_backward(nchw(grad), nchw(x), weight, *plain, [needs_x, True, False])
    return nhwc(d_x) if needs_x else None, d_weight[None]
