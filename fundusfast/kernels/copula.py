"""Launcher of `CopulaTask` in csrc/tasks.h."""

from torch import Tensor

from fundusfast.kernels import extension


def allocate(mean: Tensor, logit: Tensor) -> tuple[Tensor, Tensor]:
    return mean.new_empty(mean.shape[0]), mean.new_empty(mean.shape[0], mean.shape[1] + logit.shape[1])


def copula_nll(
    mean: Tensor, logit: Tensor, y_continuous: Tensor, y_binary: Tensor, sigma: Tensor, gamma: Tensor
) -> tuple[Tensor, Tensor]:
    """Each patient's loss, and its gradient by [mean, logit]. sigma and gamma are float64."""
    loss, gradient = allocate(mean, logit)
    patients, labels = gradient.shape
    workspace = gamma.new_empty(patients, labels + 3, labels)
    sizes = (patients, mean.shape[1], logit.shape[1])
    inputs = (mean, logit, y_continuous, y_binary, sigma, gamma)
    extension.call("copula_nll", sizes, *inputs, loss, gradient, workspace)
    return loss, gradient
