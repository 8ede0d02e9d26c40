"""Reading a timm ViT block as the record that the fused op takes, or saying why that cannot be done."""

from typing import Any

from timm import layers
from torch import Tensor, nn

from fundusfast.nn import peft_lora
from fundusfast.nn.overrides import is_watched
from fundusfast.ops.dropout import seeded_lora
from fundusfast.reference.layers import Adapter, Block, Linear, Lora, Norm

NORMS, _SCALE = (nn.LayerNorm, layers.LayerNorm), (nn.Identity, layers.LayerScale)
_PATH, _NOTHING, _DROPOUT = (nn.Identity, layers.DropPath), (nn.Identity,), (nn.Dropout, nn.Identity)
# The classes that the op computes, by the layer's place. Any other layer is an obstacle.
_KNOWN: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(["norm1", "norm2"], NORMS),
    **dict.fromkeys(["ls1", "ls2"], _SCALE),
    **dict.fromkeys(["drop_path1", "drop_path2"], _PATH),
    **dict.fromkeys(["q_norm", "k_norm", "norm"], _NOTHING),
    **dict.fromkeys(["attn_drop", "proj_drop", "drop1", "drop2"], _DROPOUT),
    **dict.fromkeys(["qkv", "proj", "fc1", "fc2"], (nn.Linear,)),
    "attn": (layers.Attention,),
    "mlp": (layers.Mlp,),
    "act": (nn.GELU, layers.GELU),
}
_TOP = ("norm1", "attn", "ls1", "drop_path1", "norm2", "mlp", "ls2", "drop_path2")


def obstacle(block: Any, training: bool = False) -> str | None:
    """Why the op would not compute this block, as it is set up now or, if `training`, in training mode."""
    found = [(name, block._modules[name]) for name in _TOP]
    found += [pair for part in (block.attn, block.mlp) for pair in part._modules.items() if pair[1] is not None]
    for name, layer in found:
        if type(layer) not in _KNOWN.get(name, ()):
            if not peft_lora.is_lora(layer):
                return f"its {name} is {type(layer).__name__}"
            if reason := peft_lora.obstacle(layer):
                return f"of its {name}, {reason}"
        if is_watched(layer, peft_lora.lora_forward):
            return f"hooks on its {name} would not be called"
        if isinstance(layer, nn.Dropout) and layer.p > 0 and (training or layer.training):
            return f"its {name} is on while training"
        for parameter in _base(layer)._parameters.values():
            if parameter is not None and parameter.requires_grad:
                return "its weights are not frozen"
    if getattr(block.mlp.act, "approximate", "none") != "none":
        return "its GELU is an approximation"
    if any(norm.weight is None or norm.bias is None for norm in (block.norm1, block.norm2)):
        return "a norm lacks its weight or bias"
    if not block.attn.fused_attn and block.attn.scale != block.attn.head_dim**-0.5:
        return "its attention has a scale of its own"
    return None


def read(
    block: Any, x: Tensor, qkv: Lora | None = None, proj: Lora | None = None, adapter: Adapter | None = None
) -> Block:
    """A block with no obstacle, with its random draws for tokens like x. LoRA is PEFT's, unless it is given."""
    attn, mlp = block.attn, block.mlp
    return Block(
        _norm(block.norm1),
        _linear(attn.qkv, qkv),
        attn.num_heads,
        _linear(attn.proj, proj),
        _gain(block.ls1, block.drop_path1, x),
        adapter,
        _norm(block.norm2),
        _linear(mlp.fc1),
        _linear(mlp.fc2),
        _gain(block.ls2, block.drop_path2, x),
    )


def _base(layer: Any) -> Any:
    return layer._modules.get("base_layer", layer)


def _norm(norm: nn.LayerNorm) -> Norm:
    return Norm(norm.weight, norm.bias, norm.eps)


def _linear(layer: nn.Module, lora: Lora | None = None) -> Linear:
    if peft_lora.is_lora(layer) and (found := peft_lora.read(layer)) is not None:
        lora = seeded_lora(found[0][None], found[1][None], *found[2:])
    return Linear(_base(layer).weight, _base(layer).bias, lora)


def _gain(scale: Any, path: Any, x: Tensor) -> Tensor | None:
    gain = None if isinstance(scale, nn.Identity) else scale.gamma[None, None]
    if isinstance(path, nn.Identity) or not path.training or path.drop_prob == 0:
        return gain
    drawn = path(x.new_ones(x.shape[0], 1, 1))  # timm's own draw, so a seed drops the same paths
    return drawn if gain is None else drawn * gain
