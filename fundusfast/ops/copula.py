"""The Gaussian-copula loss over continuous and binary labels."""

import math
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fundusfast.errors import BackendError, InputError, require
from fundusfast.kernels import copula as kernels
from fundusfast.ops.arguments import at_least_float32, check_tensor
from fundusfast.ops.backend import takes_kernel
from fundusfast.ops.ndtr import log_ndtr2
from fundusfast.reference import copula as reference

Reduction = Literal["mean", "sum", "none"]


def copula_nll(
    mean: Tensor,
    logit: Tensor,
    y_continuous: Tensor,
    y_binary: Tensor,
    sigma: Tensor,
    gamma: Tensor,
    reduction: Reduction = "mean",
) -> Tensor:
    """The negative log density of each patient's labels, reduced over patients.

    mean and y_continuous (N, C); logit and y_binary (N, B); sigma (C,); gamma (C + B, C + B), a correlation
    matrix with the continuous columns first. A NaN label was not measured and is marginalised. The density is
    exact for up to two measured binary labels, and a pairwise composite likelihood for more.

    Bad values (a binary label other than 0, 1 or NaN; sigma ≤ 0; gamma not a correlation matrix) raise an error on
    the CPU. On a GPU and under `torch.compile`, where looking would stall the step, they give a NaN loss. All
    arithmetic is float64, and the result is at least float32.
    """
    check_predictions(mean, logit, y_continuous, y_binary)
    labels = mean.shape[1] + logit.shape[1]
    check_tensor("sigma", sigma, (mean.shape[1],), mean.device)
    check_tensor("gamma", gamma, (labels, labels), mean.device)
    require(reduction in get_args(Reduction), f"reduction must be mean, sum or none, not {reduction!r}")

    inputs = (mean, logit, y_continuous, y_binary, sigma, gamma)
    # The kernel differentiates by the predictions only. Fitting sigma and gamma takes autograd around log_ndtr2.
    fitting = torch.is_grad_enabled() and (sigma.requires_grad or gamma.requires_grad or y_continuous.requires_grad)
    if takes_kernel("copula_nll", "C++", mean) and not fitting:
        loss = _forward(*inputs, reduction)[0]
    else:
        losses = reference.copula_nll(log_ndtr2, *(t.double() for t in inputs))
        loss = losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()
        loss = loss.to(at_least_float32(mean, logit))
    if mean.is_cpu and not torch.compiler.is_compiling() and math.isnan((loss.sum() if loss.dim() else loss).tolist()):
        as_parameters(sigma, gamma)
        require_labels(y_continuous, y_binary)
    return loss


def as_parameters(sigma: Any, gamma: Any) -> tuple[Tensor, Tensor]:
    """Float64 copies of a valid sigma and gamma, from tensors, arrays or lists."""
    sigma, gamma = (torch.as_tensor(t, dtype=torch.float64).detach().contiguous().clone() for t in (sigma, gamma))
    require(sigma.dim() == 1, f"sigma must be a vector, not of shape {tuple(sigma.shape)}")
    square = gamma.dim() == 2 and gamma.shape[0] == gamma.shape[1] >= len(sigma)
    require(square, f"gamma must be square and cover sigma's {len(sigma)} columns, not {tuple(gamma.shape)}")
    for rule, holds in reference.conditions(sigma, gamma).items():
        require(bool(holds), rule)
    return sigma, gamma


def require_labels(y_continuous: Tensor, y_binary: Tensor) -> None:
    for name, labels, bad, rule in (
        ("y_continuous", y_continuous, y_continuous.isinf(), "finite"),
        ("y_binary", y_binary, ~reference.is_binary(y_binary), "0, 1"),
    ):
        for row, column in bad.nonzero()[:1].tolist():
            raise InputError(f"{name}[{row}, {column}] must be {rule} or NaN, not {labels[row, column].item():g}")


def check_predictions(mean: Tensor, logit: Tensor, y_continuous: Tensor, y_binary: Tensor) -> None:
    check_tensor("mean", mean, ("patients", "continuous labels"), mean.device)
    check_tensor("logit", logit, (mean.shape[0], "binary labels"), mean.device)
    check_tensor("y_continuous", y_continuous, mean.shape, mean.device)
    check_tensor("y_binary", y_binary, logit.shape, mean.device)
    require(mean.shape[1] + logit.shape[1] > 0, "mean and logit hold no labels")


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    mean, logit = inputs[:2]
    ctx.widths, ctx.dtype = (mean.shape[1], logit.shape[1]), mean.dtype if mean.dtype == logit.dtype else None
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # autograd would take the stored gradient for a constant
        raise BackendError('copula_nll has no second derivative on its kernel; use ff.use_backend("reference")')
    if grad is None:
        return (None,) * 7
    (slopes,) = ctx.saved_tensors
    # The product also rounds to the predictions' dtype, which would otherwise be two more launches.
    both = torch.mul(grad[:, None] if grad.dim() else grad, slopes, out=torch.empty_like(slopes, dtype=ctx.dtype))
    return *both.split_with_sizes(ctx.widths, 1), *(None,) * 5


_forward = torch.library.custom_op("fundusfast::copula_nll", kernels.copula_nll, mutates_args=())
_forward.register_fake(lambda mean, logit, *rest: kernels.allocate(mean, logit, rest[-1]))
_forward.register_autograd(_differentiate, setup_context=_remember)
