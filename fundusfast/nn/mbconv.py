"""Reading a timm inverted-residual block as the record that the fused op takes, or saying why that cannot be done."""

from typing import Any

import torch
from timm import layers
from timm.layers.norm_act import FrozenBatchNormAct2d
from timm.models._efficientnet_blocks import DepthwiseSeparableConv, InvertedResidual, SqueezeExcite
from torch import Tensor, nn

from fundusfast.nn.overrides import is_watched
from fundusfast.ops.arguments import autocast_dtype
from fundusfast.reference.conv_layers import BatchNorm, Conv, DropPath, Excite, MBConv, Window

# The names of each block's convolutions and norms, in order.
PARTS: dict[type, tuple[tuple[str, str], ...]] = {
    InvertedResidual: (("conv_pw", "bn1"), ("conv_dw", "bn2"), ("conv_pwl", "bn3")),
    DepthwiseSeparableConv: (("conv_dw", "bn1"), ("conv_pw", "bn2")),
}
_CONV, _NORM = (nn.Conv2d, layers.Conv2dSame), (layers.BatchNormAct2d, FrozenBatchNormAct2d)
_SILU, _NOTHING = (nn.SiLU, layers.activations.Swish), (nn.Identity,)
_BLOCK = {"aa": _NOTHING, "se": (SqueezeExcite,), "drop_path": (nn.Identity, layers.DropPath)}
_BLOCK |= dict.fromkeys(["conv_pw", "conv_dw", "conv_pwl"], _CONV) | dict.fromkeys(["bn1", "bn2", "bn3"], _NORM)
_EXCITE = {"conv_reduce": _CONV, "act1": _SILU, "conv_expand": _CONV, "gate": (nn.Sigmoid, layers.activations.Sigmoid)}


def obstacle(block: Any) -> str | None:
    """Why the op would not compute this block, as it is set up now."""
    layers_of, parts = block._modules, PARTS[type(block)]
    if reason := _unknown_layer(block, _BLOCK):
        return reason
    for conv, norm in parts:
        if reason := norm_obstacle(layers_of[norm], activated=conv != parts[-1][0]):
            return f"in its {norm}, {reason}"
        if not is_plain(layers_of[conv], depthwise=conv == "conv_dw", sizes=(3, 5) if conv == "conv_dw" else (1,)):
            return f"its {conv} has a size, stride, padding, dilation, grouping or bias that the op lacks"
    if reason := _unknown_layer(layers_of["se"], _EXCITE):
        return f"in its se, {reason}"
    return None


def norm_obstacle(norm: Any, activated: bool) -> str | None:
    if type(norm) not in _NORM:
        return f"it is {type(norm).__name__}"
    if norm.weight is None or norm.bias is None:
        return "the weight or bias is missing"
    if _is_training(norm) and (norm.momentum is None or not norm.track_running_stats):
        return "the running statistics are not a moving average"
    return _unknown_layer(norm, {"drop": _NOTHING, "act": _SILU if activated else _NOTHING})


def is_plain(conv: Any, depthwise: bool, sizes: tuple[int, ...]) -> bool:
    if type(conv) not in _CONV:
        return False
    size, stride, same = window(conv)
    square = conv.kernel_size == (size, size) and conv.stride == (stride, stride) and conv.dilation == (1, 1)
    padded = same or (conv.padding == (size // 2, size // 2) and conv.padding_mode == "zeros")
    grouped = conv.weight.shape[1] == 1 and conv.groups == conv.weight.shape[0] if depthwise else conv.groups == 1
    return square and padded and grouped and size in sizes and stride <= min(size, 2) and conv.bias is None


def window(conv: Any) -> Window:
    return Window(conv.kernel_size[0], conv.stride[0], type(conv) is not nn.Conv2d)


def read(block: Any, x: Tensor, expand: Conv | None = None) -> MBConv:
    """A block with no obstacle, with its drop-path drawn for x. `expand` goes before a block that has none."""
    layers_of = block._modules
    *first, depthwise, project = (Conv(layers_of[c].weight, read_norm(layers_of[n])) for c, n in PARTS[type(block)])
    down, up = block.se.conv_reduce, block.se.conv_expand
    excite = Excite(down.weight, down.bias, up.weight, up.bias)
    drop = _draw(block.drop_path, x) if block.has_skip else None
    return MBConv(
        first[0] if first else expand, depthwise, window(block.conv_dw), excite, project, block.has_skip, drop
    )


def read_norm(norm: Any) -> BatchNorm:
    tensors, training = (norm.weight, norm.bias, norm.running_mean, norm.running_var), _is_training(norm)
    batches, momentum = (norm.num_batches_tracked, norm.momentum) if training else (None, 0.0)
    return BatchNorm(*tensors, batches, norm.eps, momentum, training)


def _is_training(norm: Any) -> bool:
    return type(norm) is not FrozenBatchNormAct2d and (norm.training or norm.running_mean is None)


def _unknown_layer(module: Any, known: dict[str, Any]) -> str | None:
    for name, layer in module._modules.items():
        if layer is not None and type(layer) not in known.get(name, ()):
            return f"its {name} is {type(layer).__name__}"
        if layer is not None and is_watched(layer):
            return f"hooks on its {name} would not be called"
    return None


def _draw(path: Any, x: Tensor) -> DropPath | None:
    """The draw that timm makes, so a seed drops the same paths."""
    if type(path) is nn.Identity or not path.training or path.drop_prob == 0:
        return None
    chance = 1 - path.drop_prob
    keep = torch.empty(x.shape[0], dtype=autocast_dtype(x), device=x.device).bernoulli_(chance)
    return DropPath(keep, 1 / chance if chance > 0 and path.scale_by_keep else 1.0)
