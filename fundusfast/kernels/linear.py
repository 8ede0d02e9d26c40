"""A linear layer's weight gradient, on cuBLAS."""

import torch
from torch import Tensor


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """gradᵀ x in float32, for 16-bit rows."""
    if type(x) is Tensor and x.is_cpu:  # only CUDA has this product; the tests on a CPU still run all around it
        return grad.T.float() @ x.float()
    return torch.mm(grad.T, x, out_dtype=torch.float32)
