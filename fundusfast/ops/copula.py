"""The Gaussian-copula loss over continuous and binary labels."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor

from fundusfast.errors import require
from fundusfast.kernels import copula as kernels
from fundusfast.ops.arguments import at_least_float32, check_tensor, refuse_second_derivative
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

    Values are not inspected, which would stall a GPU: a binary label other than 0, 1 or NaN gives NaN, and
    `ff.nn.CopulaLoss` validates sigma and gamma once. The result is at least float32.
    """
    check_predictions(mean, logit, y_continuous, y_binary)
    labels = mean.shape[1] + logit.shape[1]
    check_tensor("sigma", sigma, (mean.shape[1],), mean.device)
    check_tensor("gamma", gamma, (labels, labels), mean.device)
    require(reduction in get_args(Reduction), f"reduction must be mean, sum or none, not {reduction!r}")

    dtype = at_least_float32(mean, logit)
    data, parameters = (mean, logit, y_continuous, y_binary), (sigma.double(), gamma.double())
    # The kernel differentiates by the predictions only. Fitting sigma and gamma takes autograd around log_ndtr2.
    fitting = torch.is_grad_enabled() and any(t.requires_grad for t in (sigma, gamma, y_continuous))
    if takes_kernel("copula_nll", "C++", mean) and not fitting:
        exact = at_least_float32(mean, logit, y_continuous)
        losses = _forward(*(t.to(exact) for t in data), *parameters)[0]
    else:
        losses = reference.copula_nll(log_ndtr2, *(t.double() for t in (*data, *parameters)))
    return (losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()).to(dtype)


def check_predictions(mean: Tensor, logit: Tensor, y_continuous: Tensor, y_binary: Tensor) -> None:
    check_tensor("mean", mean, ("patients", "continuous labels"), mean.device)
    check_tensor("logit", logit, (mean.shape[0], "binary labels"), mean.device)
    check_tensor("y_continuous", y_continuous, mean.shape, mean.device)
    check_tensor("y_binary", y_binary, logit.shape, mean.device)
    require(mean.shape[1] + logit.shape[1] > 0, "mean and logit hold no labels")


def _remember(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.widths = inputs[0].shape[1], inputs[1].shape[1]
    ctx.save_for_backward(output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("copula_nll")
    grads = (None, None) if grad is None else (grad[:, None] * ctx.saved_tensors[0]).split(ctx.widths, dim=1)
    return *grads, None, None, None, None


_forward = torch.library.custom_op("fundusfast::copula_nll", kernels.copula_nll, mutates_args=())
_forward.register_fake(lambda mean, logit, *_: kernels.allocate(mean, logit))
_forward.register_autograd(_differentiate, setup_context=_remember)
