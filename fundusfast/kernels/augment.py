"""Launches csrc/augment.cpp."""

import numpy as np
import torch
from torch import Tensor

from fundusfast.kernels import extension


def augment(
    canvases: Tensor, warp: Tensor, colour: Tensor, scale: Tensor, other: Tensor | None, share: float
) -> Tensor:
    """On the CPU, in float32. A thread owns whole images: it warps one into the output, then finishes it in place."""
    # NumPy asks for huge pages. Faulting in PyTorch's small ones would take as long as the work.
    out = torch.from_numpy(np.empty(canvases.shape, np.float32))
    inputs = [t.contiguous() for t in (canvases, warp, colour, scale, *([] if other is None else [other]))]
    extension.augment(out, inputs, share)
    return out
