"""Depthwise convolutions: leaves on maps (B, H, W, C)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference import maps
from fundusfast.reference.batch_norm import fold, measured
from fundusfast.reference.conv_layers import BatchNorm, Conv, Grad, Map, Window
from fundusfast.reference.maps import aten, nchw, nhwc
from fundusfast.reference.mbconv import pad_unevenly


def forward(x: Map, weight: Tensor, window: Window, norm: BatchNorm | None) -> Map:
    weight = weight.to(x.raw.dtype)
    if x.stats is None:
        return measured(_convolve(x.raw, window, weight), norm)
    return measured(maps.by_parts(lambda part: (_convolve(maps.activated(x, part), window, weight),), x.raw)[0], norm)


def folded(x: Tensor, conv: Conv, window: Window) -> tuple[Tensor, Tensor]:
    """The convolution, its frozen norm and SiLU. Also gives terms (B, any, C) that add up to each image's mean."""
    y = F.silu(_convolve(x, window, *fold(conv, x.dtype)), inplace=True)
    return y, maps.pixel_sums(y)[:, None] / (y.shape[1] * y.shape[2])


def backward(grad: Grad, x: Map, weight: Tensor, window: Window, skip: Tensor | None) -> tuple[Grad, Tensor]:
    """Gradients of x and of the weight. `skip` is added to the first, for an x with no norm."""
    flipped, unit = weight.flip(2, 3).to(x.raw.dtype), Window(window.size, 1, False)
    shifts = [window.size // 2 - window.padding(length)[0] for length in x.raw.shape[1:3]]

    # In 16 bits, oneDNN runs a strided gradient ten times as fast at stride 1. In float32 it is the other way round.
    strided = window.stride > 1 and x.raw.element_size() > 2 and not any(shifts)
    options = None, [window.stride if strided else 1] * 2, [window.size // 2] * 2, [1, 1], False, [0, 0], len(weight)

    def by_aten(grad: Tensor, inputs: Tensor, wanted: list[bool]) -> tuple[Tensor, ...]:
        return aten.convolution_backward(nchw(grad), nchw(inputs), weight.to(grad.dtype), *options, wanted)

    def gradients(part: slice) -> tuple[Tensor, Tensor, Any]:
        values = spread = maps.finished(grad, part)
        normed = None if x.stats is None else maps.normalised(x, part)
        inputs = x.raw[part] if normed is None else F.silu(normed)
        if window.stride > 1 and not strided:
            spread = torch.zeros_like(inputs)
            spread[:, shifts[0] :: window.stride, shifts[1] :: window.stride] = values
        if inputs.is_cpu and window.size > 3:
            d_weight = _correlate(inputs, values, window, shifts)
        else:
            d_weight = by_aten(spread, inputs, [False, True, False])[1][None]
        d_x = nhwc(by_aten(spread, inputs, [True, False, False])[0]) if strided else _convolve(spread, unit, flipped)
        if normed is None:
            return d_x if skip is None else d_x.add_(skip[part]), d_weight, None
        aten.silu_backward.grad_input(d_x, normed, grad_input=d_x)
        return d_x, d_weight, maps.gradient_sums(d_x, x, part)

    d_x, d_weight, sums = maps.by_parts(gradients, x.raw)
    return Grad(d_x) if sums is None else Grad(d_x, x, maps.total(sums)), maps.total(d_weight)


def _convolve(x: Tensor, window: Window, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    planes, padding = pad_unevenly(nchw(x), window)
    return nhwc(F.conv2d(planes, weight, bias, window.stride, padding, 1, len(weight)))


def _correlate(x: Tensor, grad: Tensor, window: Window, shifts: list[int]) -> Tensor:
    """Each image's weight gradient, as a convolution whose filter is its grad. Past 3×3, oneDNN's own is far slower."""
    options = None, 1, window.size // 2, window.stride, x.shape[3]
    each = [F.conv2d(nchw(x[i : i + 1]), nchw(grad)[i, :, None], *options) for i in range(len(x))]
    return torch.cat(each).narrow(2, shifts[0], window.size).narrow(3, shifts[1], window.size)
