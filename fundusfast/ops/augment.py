"""The loader's work on a batch. It has no gradient, and is not public."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fundusfast.errors import require
from fundusfast.ops.backend import leaves, takes_kernel


def augment(
    canvases: Tensor,
    warp: np.ndarray,
    colour: np.ndarray,
    mean: Sequence[float],
    std: Sequence[float],
    other: Tensor | None = None,
    share: float = 0.0,
) -> Tensor:
    """Bytes (n, H, W, 3) -> normalised float32 of that shape, with `share` of an earlier result mixed in."""
    n = len(canvases)
    require(canvases.dtype == torch.uint8 and canvases.shape[3:] == (3,), "canvases must be bytes (n, H, W, 3)")
    require((warp.shape, colour.shape) == ((n, 2, 3), (n, 3, 4)), "each image needs a warp and a colour matrix")
    fits = other is None or (other.shape, other.dtype, other.device) == (canvases.shape, torch.float32, canvases.device)
    require(fits, "mixup needs two batches of one shape")
    scale = np.array([np.full(3, 1 / 255), -np.broadcast_to(mean, 3)]) / std
    kernel = canvases.is_cpu and takes_kernel("augment", "C++", canvases)
    still = not kernel and (warp == np.eye(2, 3)).all()  # the reference would round on its way through a grid
    matrices = [
        torch.from_numpy(m.astype(np.float32)).to(canvases.device, non_blocking=True) for m in (warp, colour, scale)
    ]
    return leaves("augment", kernel).augment(canvases, None if still else matrices[0], *matrices[1:], other, share)
