"""`fuse()`: the fast paths for a timm model that a user already has."""

import logging

from timm.models.efficientnet import EfficientNet
from timm.models.eva import Eva
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from fundusfast.errors import require
from fundusfast.nn import efficientnet, peft_lora
from fundusfast.nn.overrides import override_forward, override_of
from fundusfast.nn.recompute import Memory, blocks_of, check_memory, set_memory
from fundusfast.nn.vit import fuse_blocks

logger = logging.getLogger("fundusfast")


def fuse[Model: nn.Module](model: Model, memory: Memory = "normal") -> Model:
    """Speeds up a timm model in place and returns it, with the same parameters and `state_dict` keys.

    Each frozen ViT block runs as one op with its PEFT LoRA layers, and so does each inverted-residual block of an
    EfficientNet. Any other LoRA layer runs through `ff.ops.lora_linear`, and a CNN runs channels-last. With
    `memory="low"`, each block of a ViT, EfficientNet or ResNet is recomputed in backward. What cannot be fused
    exactly is left as it is, and the `fundusfast` logger says which and why.
    """
    require(isinstance(model, nn.Module), f"model must be an nn.Module, not {type(model).__name__}")
    check_memory(memory)
    found = _foreign_blocks(model) | fuse_blocks(model) | efficientnet.fuse_blocks(model)
    set_memory(model, memory)
    for name, layer in model.named_modules():
        if peft_lora.is_lora(layer) and override_of(layer) in (None, peft_lora.lora_forward):
            override_forward(layer, peft_lora.lora_forward)
            found[name] = peft_lora.obstacle(layer)
    for reason in dict.fromkeys(filter(None, found.values())):
        names = ", ".join(name for name in found if found[name] == reason)
        logger.warning("fuse() left %s unfused: %s", names, reason)

    networks = [m for m in model.modules() if isinstance(m, EfficientNet | ResNet)]
    for network in networks:
        efficientnet.use_channels_last(network)
    if not found and not networks and not any("low_memory" in vars(m) for m in model.modules()) and memory == "normal":
        kinds = "timm ViT block, PEFT LoRA layer, EfficientNet or ResNet"
        logger.warning("fuse() changed nothing: %s has no %s", type(model).__name__, kinds)
    return model


def _foreign_blocks(model: nn.Module) -> dict[str, str | None]:
    """Every block of a known network, with the reason that holds unless it turns out to be one that we fuse."""
    reasons = {}
    for vit in model.modules():
        for block in vit.blocks if isinstance(vit, VisionTransformer | Eva) else ():
            rotary = getattr(vit, "rope", None) is not None
            reasons[block] = "it has rotary attention" if rotary else f"it is {type(block).__name__}, not timm's Block"
    for cnn in model.modules():
        for block in blocks_of(cnn) if isinstance(cnn, EfficientNet) else ():
            reasons[block] = f"it is {type(block).__name__}, not an inverted-residual block"
    return {name: reasons[module] for name, module in model.named_modules() if module in reasons}
