"""From bytes to a model's input: one warp, one colour matrix, normalisation and mixup."""

import torch
import torch.nn.functional as F
from torch import Tensor


def augment(
    canvases: Tensor, warp: Tensor | None, colour: Tensor, scale: Tensor, other: Tensor | None, share: float
) -> Tensor:
    """Bytes (n, H, W, 3) -> floats of that shape.

    warp (n, 2, 3) maps an output position (x, y, 1) to the canvas, in pixels from the top left corner.
    colour (n, 3, 4) maps (r, g, b, the warped image's mean level) to the new (r, g, b), kept within 0 to 255.
    A level then becomes level · scale[0] + scale[1], and `share` of `other` is mixed in.
    """
    images = canvases.to(colour.dtype).permute(0, 3, 1, 2)
    if warp is not None:
        images = F.grid_sample(images, _grid(warp, *images.shape[2:]), align_corners=False)
    lift = colour[:, None, :, 3] * images.mean((1, 2, 3))[:, None, None]
    levels = torch.baddbmm(lift, images.flatten(2).mT, colour[:, :, :3].mT).clamp_(0, 255)
    out = torch.addcmul(scale[1], levels, scale[0]).view(canvases.shape)
    return out if other is None else out.lerp_(other, share)


def _grid(warp: Tensor, height: int, width: int) -> Tensor:
    """From −1 to 1, for `grid_sample`. `affine_grid` takes a matrix product, which a GPU may round to TF32."""
    x, y = (torch.arange(size, dtype=warp.dtype, device=warp.device) + 0.5 for size in (width, height))
    to_grid = torch.stack([warp[:, 0] * (2 / width), warp[:, 1] * (2 / height)], -1)[:, :, None, None]
    return to_grid[:, 0] * x[:, None] + (to_grid[:, 1] * y[:, None, None] + (to_grid[:, 2] - 1))
