"""The bivariate normal CDF in log space."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from fundusfast.errors import InputError, require
from fundusfast.kernels import ndtr as kernels
from fundusfast.ops.arguments import at_least_float32
from fundusfast.ops.backend import takes_kernel
from fundusfast.reference import ndtr as reference


def log_ndtr2(h: Tensor | float, k: Tensor | float, rho: Tensor | float) -> Tensor:
    """log P(X ≤ h, Y ≤ k) for standard normal X and Y with correlation `rho`.

    Broadcasts, is differentiable in all three to any order, and keeps its relative accuracy in the tails. It is
    computed in float64 and returned in the inputs' dtype, at least float32. |rho| > 1 gives NaN.
    """
    for name, x in (("h", h), ("k", k), ("rho", rho)):
        real = not x.is_complex() if isinstance(x, Tensor) else isinstance(x, Real)
        require(real, f"{name} must be a real tensor or a number")
    tensors = [t for t in (h, k, rho) if isinstance(t, Tensor)]
    device = tensors[0].device if tensors else torch.device("cpu")
    require(all(t.device == device for t in tensors), "h, k and rho must be on one device")
    dtype = at_least_float32(*tensors) if tensors else torch.float64
    # A Python number is a float64: rounding 0.9999 to float32 would change 1 − rho in its fourth digit.
    points = [
        t if isinstance(t, Tensor) else torch.full((), t, dtype=torch.float64, device=device) for t in (h, k, rho)
    ]
    try:
        points = torch.broadcast_tensors(*points)
    except RuntimeError:
        raise InputError(f"h, k and rho do not broadcast: {[tuple(t.shape) for t in points]}") from None
    if takes_kernel("log_ndtr2", "C++", points[0]):
        return _forward(*points, dtype, torch.is_grad_enabled() and any(t.requires_grad for t in tensors))[0]
    return reference.log_ndtr2(*(t.double() for t in points)).to(dtype)


def _remember(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    *point, slopes = ctx.saved_tensors
    if torch.is_grad_enabled():  # for a second derivative: autograd would take the stored gradient for a constant
        h, k, rho = (t.double() for t in point)
        slopes = reference.gradient(h, k, rho, log_ndtr2(h, k, rho))
    needed = [grad is not None and needs for needs in ctx.needs_input_grad]
    return *(grad * slopes[i] if needed[i] else None for i in range(3)), None, None


_forward = torch.library.custom_op("fundusfast::log_ndtr2", kernels.log_ndtr2, mutates_args=())
_forward.register_fake(lambda h, k, rho, dtype, differentiate: kernels.allocate(h, dtype, differentiate))
_forward.register_autograd(_differentiate, setup_context=_remember)
