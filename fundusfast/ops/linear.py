"""A linear layer under autocast whose weight gradient is written in float32, not in 16 bits and then cast.

With few rows, as in CdCL's head, that cast moves more bytes than the product.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.kernels.linear import weight_gradient
from fundusfast.ops.arguments import autocast_dtype, refuse_second_derivative
from fundusfast.ops.backend import takes_kernel


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    casts = weight.dtype == torch.float32 != autocast_dtype(weight) and weight.requires_grad and torch.is_grad_enabled()
    transformed = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if transformed or not casts or not takes_kernel("linear", "Triton", x):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.to(autocast_dtype(weight)), weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        weight = weight.to(x.dtype)
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        d_x = grad @ weight if ctx.needs_input_grad[0] else None
        d_bias = rows.sum(0, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        return d_x, weight_gradient(rows, x.reshape(-1, x.shape[-1])), d_bias
