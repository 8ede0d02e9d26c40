"""Putting the fused inverted-residual block, and the channels-last layout, into a timm CNN."""

from functools import partial
from typing import Any

import torch
from timm.models._efficientnet_blocks import DepthwiseSeparableConv
from timm.models.efficientnet import EfficientNet
from torch import Tensor, nn

from fundusfast.nn import mbconv as timm_block
from fundusfast.nn.overrides import is_watched, override_forward, override_of
from fundusfast.nn.recompute import recomputed, recomputed_forward
from fundusfast.ops.backend import current_backend, is_exporting
from fundusfast.ops.mbconv import as_pointwise, mbconv
from fundusfast.reference.conv_layers import Conv


def fuse_blocks(model: nn.Module) -> dict[str, str | None]:
    """Overrides every inverted-residual block. Returns each block's name, and any reason to leave it."""
    found = {}
    for name, module in model.named_modules():
        block: Any = module
        if type(module) in timm_block.PARTS and override_of(module) in (None, _block_forward, recomputed_forward):
            block.low_memory = getattr(block, "low_memory", override_of(module) is recomputed_forward)
            override_forward(module, _block_forward)
            found[name] = timm_block.obstacle(module)
        elif type(module) in timm_block.PARTS:
            found[name] = "it has a forward of its own"
        elif type(module) is EfficientNet and "forward_features" not in vars(module):
            block.forward_features = partial(_forward_features, module)
    return found


def use_channels_last(network: nn.Module) -> None:
    """Makes the first convolution's input channels-last, a layout that the rest of a CNN then follows.

    Parameters keep theirs: an optimiser may hold state in it, and safetensors saves no other.
    """
    stem = next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None)
    if stem is not None and override_of(stem) is None:
        override_forward(stem, _channels_last_forward)


def _channels_last_forward(stem: nn.Module, images: Tensor) -> Tensor:
    return type(stem).forward(stem, images.contiguous(memory_format=torch.channels_last))


def _takes_op(block: Any, x: Tensor) -> bool:
    return current_backend() != "reference" and not _is_recorded(x) and not x.is_meta and not timm_block.obstacle(block)


def _is_recorded(x: Tensor) -> bool:
    """Tracers, exporters and `torch.func` get a block layer by layer."""
    return isinstance(x, torch.fx.Proxy) or is_exporting() or torch._C._are_functorch_transforms_active()


def _block_forward(block: Any, x: Tensor) -> Tensor:
    if _takes_op(block, x):
        return mbconv(x, timm_block.read(block, x), block.low_memory)
    by_layers = partial(type(block).forward, block)
    return recomputed(block, by_layers, x) if block.low_memory and not _is_recorded(x) else by_layers(x)


def _forward_features(net: Any, x: Tensor) -> Tensor:
    """The stem is the expansion that the first block lacks, so the largest map of all is never saved."""
    if not _stem_joins_first_block(net, x):
        return EfficientNet.forward_features(net, x)
    stages = list(net.blocks)
    first, *rest = stages[0]
    x, weight = as_pointwise(x, net.conv_stem.weight, timm_block.window(net.conv_stem))
    x = mbconv(x, timm_block.read(first, x, Conv(weight, timm_block.read_norm(net.bn1))), first.low_memory)
    for layer in (*rest, *stages[1:], net.conv_head, net.bn2):
        x = layer(x)
    return x


def _first(layers: Any) -> Any:
    return layers[0] if type(layers) is nn.Sequential and len(layers) else None


def _stem_joins_first_block(net: Any, x: Tensor) -> bool:
    first, stem = _first(_first(net.blocks)), net.conv_stem
    if type(first) is not DepthwiseSeparableConv or first.has_skip or net.grad_checkpointing or not _takes_op(first, x):
        return False
    ours = (stem, _channels_last_forward), (first, _block_forward), (net.bn1,), (net.blocks,), (net.blocks[0],)
    if any(is_watched(*pair) for pair in ours) or override_of(first) is None:
        return False
    plain = timm_block.is_plain(stem, depthwise=False, sizes=(3,)) and not timm_block.norm_obstacle(net.bn1, True)
    return plain and x.dim() == 4 and x.shape[1] == stem.weight.shape[1] <= 4
