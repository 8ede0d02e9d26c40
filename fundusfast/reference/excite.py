"""Squeeze-and-excitation, with the 1×1 convolution after it: leaves on maps (B, H, W, C)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference import maps, pointwise
from fundusfast.reference.batch_norm import fold, measured
from fundusfast.reference.conv_layers import Conv, Excite, Gating, Grad, Map
from fundusfast.reference.maps import aten, per_image


def forward(x: Map, excite: Excite, conv: Conv) -> tuple[Map, Gating]:
    weight, pixels = conv.weight.to(x.raw.dtype), x.raw.shape[1] * x.raw.shape[2]

    def project(part: slice) -> tuple[Tensor, ...]:
        values = maps.activated(x, part)
        gating = _gating(maps.pixel_sums(values) / pixels, excite)
        return pointwise.convolve(values.mul_(per_image(gating.gate, values)), weight), *gating

    out, *gating = maps.by_parts(project, x.raw)
    return measured(out, conv.norm), Gating(*gating)


def folded_(x: Tensor, terms: Tensor, excite: Excite, conv: Conv, skip: Tensor | None) -> Tensor:
    """The block's output, from the two results of `depthwise.folded`, the first of which it may overwrite."""
    y = pointwise.convolve(x.mul_(per_image(_gating(terms.sum(1), excite).gate, x)), *fold(conv, x.dtype))
    return y if skip is None else y.add_(skip)


def backward(
    grad: Grad, weight: Tensor, x: Map, excite: Excite, gating: Gating
) -> tuple[Grad, Tensor, tuple[Tensor, ...]]:
    """Gradients of x, of the convolution's weight, and of `excite`."""
    weight, pixels = weight.to(x.raw.dtype), x.raw.shape[1] * x.raw.shape[2]
    down, up = (t.flatten(1).to(gating.gate.dtype) for t in (excite.down_weight, excite.up_weight))

    def gradients(part: slice) -> tuple[Tensor, ...]:
        d_out, normed, gate = maps.finished(grad, part), maps.normalised(x, part), per_image(gating.gate[part], x.raw)
        gated = F.silu(normed).mul_(gate)
        d_x, d_weight = pointwise.gradients(d_out, gated, weight, needs_x=True)
        d_logit = maps.pixel_sums(gated.mul_(d_x)) * (1 - gating.gate[part])  # `gated` has the slope's other factor
        d_hidden = aten.silu_backward(d_logit @ up, gating.hidden[part])
        torch.addcmul(per_image(d_hidden @ down / pixels, d_x), d_x, gate, out=d_x)
        aten.silu_backward.grad_input(d_x, normed, grad_input=d_x)
        return d_x, maps.gradient_sums(d_x, x, part), d_weight, d_logit, d_hidden

    d_x, sums, d_weight, d_logit, d_hidden = maps.by_parts(gradients, x.raw)
    d_excite = d_hidden.T @ gating.pooled, d_hidden.sum(0), d_logit.T @ F.silu(gating.hidden), d_logit.sum(0)
    return Grad(d_x, x, maps.total(sums)), maps.total(d_weight), d_excite


def _gating(pooled: Tensor, excite: Excite) -> Gating:
    down, down_bias, up, up_bias = (t.to(pooled.dtype) for t in excite)
    hidden = F.linear(pooled, down.flatten(1), down_bias)
    return Gating(pooled, hidden, F.linear(F.silu(hidden), up.flatten(1), up_bias).sigmoid_())
