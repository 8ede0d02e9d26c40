"""The bivariate normal CDF in log space."""

from typing import Any

import torch
from torch import Tensor

from fundusfast.errors import InputError, require
from fundusfast.kernels import ndtr as kernels
from fundusfast.ops.arguments import at_least_float32, refuse_second_derivative
from fundusfast.ops.backend import takes_kernel
from fundusfast.reference import ndtr as reference


def log_ndtr2(h: Tensor | float, k: Tensor | float, rho: Tensor | float) -> Tensor:
    """log P(X ≤ h, Y ≤ k) for standard normal X and Y with correlation `rho`.

    Broadcasts, is differentiable in all three, and keeps its relative accuracy in the tails. It is
    computed in float64 and returned in the inputs' dtype, at least float32. |rho| > 1 gives NaN.
    """
    tensors = [t for t in (h, k, rho) if isinstance(t, Tensor)]
    device = tensors[0].device if tensors else torch.device("cpu")
    require(all(t.device == device for t in tensors), "h, k and rho must be on one device")
    dtype = at_least_float32(*tensors) if tensors else torch.float64
    # A Python number is a float64: rounding 0.9999 to float32 would change 1 − rho in its fourth digit.
    exact = dtype if len(tensors) == 3 else torch.float64
    points = [
        t.to(exact) if isinstance(t, Tensor) else torch.full((), t, dtype=exact, device=device) for t in (h, k, rho)
    ]
    try:
        points = torch.broadcast_tensors(*points)
    except RuntimeError:
        raise InputError(f"h, k and rho do not broadcast: {[tuple(t.shape) for t in points]}") from None
    if takes_kernel("log_ndtr2", "C++", points[0]):
        return _forward(*points)[0].to(dtype)
    return reference.log_ndtr2(*(t.double() for t in points)).to(dtype)


def _remember(ctx: Any, inputs: Any, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, ...]:
    refuse_second_derivative("log_ndtr2")
    return (grad * ctx.saved_tensors[0]).unbind()


_forward = torch.library.custom_op("fundusfast::log_ndtr2", kernels.log_ndtr2, mutates_args=())
_forward.register_fake(lambda h, k, rho: kernels.allocate(h))
_forward.register_autograd(_differentiate, setup_context=_remember)
