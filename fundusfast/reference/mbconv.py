"""EfficientNet's inverted-residual block, layer by layer."""

import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference.conv_layers import BatchNorm, MBConv, Window


def mbconv(x: Tensor, block: MBConv) -> Tensor:
    """(B, C, H, W) -> (B, O, H / stride, W / stride)."""
    y, excite = x, block.excite
    if block.expand is not None:
        y = F.silu(_normalise(F.conv2d(y, block.expand.weight), block.expand.norm))
    y, padding = pad_unevenly(y, block.window)
    y = F.conv2d(y, block.depthwise.weight, None, block.window.stride, padding, groups=y.shape[1])
    y = F.silu(_normalise(y, block.depthwise.norm))
    hidden = F.silu(F.conv2d(y.mean((2, 3), keepdim=True), excite.down_weight, excite.down_bias))
    y = y * F.conv2d(hidden, excite.up_weight, excite.up_bias).sigmoid()
    y = _normalise(F.conv2d(y, block.project.weight), block.project.norm)
    if block.drop is not None:
        y = y * (block.drop.scale * block.drop.keep).view(-1, 1, 1, 1)
    return y + x if block.skip else y


def pad_unevenly(x: Tensor, window: Window) -> tuple[Tensor, tuple[int, int]]:
    """Adds to (B, C, H, W) what padding a convolution cannot, and gives the rest."""
    (top, bottom), (left, right) = window.padding(x.shape[2]), window.padding(x.shape[3])
    return x if (top, left) == (bottom, right) else F.pad(x, (0, right - left, 0, bottom - top)), (top, left)


def _normalise(x: Tensor, norm: BatchNorm) -> Tensor:
    if norm.training and norm.batches is not None:
        norm.batches.add_(1)
    return F.batch_norm(x, norm.mean, norm.var, norm.weight, norm.bias, bool(norm.training), norm.momentum, norm.eps)
