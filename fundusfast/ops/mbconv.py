"""EfficientNet's inverted-residual block as one op, with a hand-written backward."""

import torch
from torch import Tensor

from fundusfast.ops import mbconv_autograd
from fundusfast.ops.arguments import autocast_dtype, check_tensor
from fundusfast.ops.backend import current_backend, takes_kernel
from fundusfast.reference import mbconv as reference
from fundusfast.reference.conv_layers import MBConv, Window


def mbconv(x: Tensor, block: MBConv, low_memory: bool = False) -> Tensor:
    """(B, C, H, W) -> a channels-last map. `low_memory` saves the input alone, and recomputes the rest in backward."""
    weight = block.depthwise.weight
    channels = weight.shape[0] if block.expand is None else block.expand.weight.shape[1]
    check_tensor("x", x, ("B", channels, "H", "W"), weight.device)
    dtype, window = autocast_dtype(weight), block.window
    values = x.shape[0] * window.outputs(x.shape[2]) * window.outputs(x.shape[3])
    # PyTorch has the errors for a batch with no variance, and for an input of another dtype than the weights'.
    if current_backend() == "reference" or values < 2 or autocast_dtype(x) != dtype:
        return reference.mbconv(x, block)
    if block.skip and x.dtype != dtype:  # the skip keeps its precision
        return mbconv(x.to(dtype), block._replace(skip=False), low_memory) + x

    pixels = x.to(dtype).permute(0, 2, 3, 1)
    kernel = takes_kernel("mbconv", "Triton", pixels)
    needed = torch.is_grad_enabled() and any(t.requires_grad for t in (x, *block.trained()))
    if needed or block.drop is not None or any(conv.norm.training for conv in block.convs()):
        return mbconv_autograd.apply(pixels, block, kernel, low_memory or not needed).permute(0, 3, 1, 2)
    return mbconv_autograd.infer(pixels, block, kernel).permute(0, 3, 1, 2)


def as_pointwise(images: Tensor, weight: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """A convolution over few channels as a 1×1 one: the images' patches, and the weight in their order."""
    count, channels, height, width = images.shape
    (top, bottom), (left, right) = window.padding(height), window.padding(width)
    padded = images.new_zeros(
        count, top + height + bottom, left + width + right, channels, dtype=autocast_dtype(images)
    )
    padded[:, top : top + height, left : left + width] = images.permute(0, 2, 3, 1)  # the copy is also the cast
    patches = padded.unfold(1, window.size, window.stride).unfold(2, window.size, window.stride)
    patches = patches.permute(0, 1, 2, 4, 5, 3).flatten(3).permute(0, 3, 1, 2)
    return patches, weight.permute(0, 2, 3, 1).flatten(1)[:, :, None, None]
