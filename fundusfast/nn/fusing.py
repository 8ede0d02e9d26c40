"""`fuse()`: the fast paths for a timm model that a user already has."""

import logging
import sys
from typing import Any, TypeVar

import torch
from timm.models.efficientnet import EfficientNet
from timm.models.resnet import ResNet
from torch import Tensor, nn

from fundusfast.errors import require
from fundusfast.nn.recompute import Memory, check_memory, override_forward, set_memory
from fundusfast.ops import lora_linear

logger = logging.getLogger("fundusfast")
Model = TypeVar("Model", bound=nn.Module)


def fuse(model: Model, memory: Memory = "normal") -> Model:
    """Speeds up a timm model in place and returns it, with the same parameters and `state_dict` keys.

    PEFT's LoRA layers run through `ff.ops.lora_linear`, and a CNN runs channels-last. With
    `memory="low"`, each block of a ViT, EfficientNet or ResNet is recomputed in backward. A LoRA layer that
    cannot be fused exactly is left as it is, and the `fundusfast` logger says why.
    """
    require(isinstance(model, nn.Module), f"model must be an nn.Module, not {type(model).__name__}")
    check_memory(memory)
    set_memory(model, memory)
    peft = sys.modules.get("peft.tuners.lora.layer")  # a model with PEFT layers has imported it
    layers = {name: m for name, m in model.named_modules() if peft and isinstance(m, peft.LoraLayer)}
    left: dict[str, list[str]] = {}
    for name, layer in layers.items():
        is_linear = peft is not None and type(layer) is peft.Linear
        if reason := _obstacle(layer) if is_linear else "it is not a plain LoRA Linear":
            left.setdefault(reason, []).append(name)
        else:
            override_forward(layer, _lora_forward)
    for reason, names in left.items():
        logger.warning("fuse() left %s as it is: %s", ", ".join(names), reason)

    networks = [m for m in model.modules() if isinstance(m, EfficientNet | ResNet)]
    for network in networks:
        use_channels_last(network)
    if not layers and not networks and memory == "normal":
        logger.warning(
            "fuse() changed nothing: %s has no PEFT LoRA layer, EfficientNet or ResNet", type(model).__name__
        )
    return model


def use_channels_last(network: nn.Module) -> None:
    """Makes the first convolution's input channels-last, a layout that the rest of a CNN then follows.

    Parameters keep theirs: an optimiser may hold state in it, and safetensors saves no other.
    """
    if stem := next((m for m in network.modules() if isinstance(m, nn.Conv2d)), None):
        override_forward(stem, _channels_last_forward)


def _channels_last_forward(stem: nn.Module, images: Tensor) -> Tensor:
    return type(stem).forward(stem, images.contiguous(memory_format=torch.channels_last))


def _obstacle(layer: Any) -> str | None:
    """Why the op would not compute what PEFT does for this layer as it is set up now."""
    active = [name for name in layer.active_adapters if name in layer.lora_A]
    if len(active) != 1:
        return f"{len(active)} adapters are active"
    name = active[0]
    parts = layer.base_layer, layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]
    if name in layer.lora_variant:
        return "it is a LoRA variant, such as DoRA"
    if any(type(part) is not nn.Linear for part in parts[:3]) or parts[2].bias is not None:
        return "its base layer or its LoRA pair is not a plain linear map"
    if any(m._forward_hooks or m._forward_pre_hooks or m._backward_hooks or m._backward_pre_hooks for m in parts):
        return "hooks on its parts would not be called"
    return None


def _lora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    # Merging, disabling and switching adapters can all happen after fuse(), so they are checked on each call.
    if args or kwargs or layer.merged or layer.disable_adapters or _obstacle(layer):
        return type(layer).forward(layer, x, *args, **kwargs)
    name = next(name for name in layer.active_adapters if name in layer.lora_A)
    base, drop = layer.base_layer, layer.lora_dropout[name]
    dropout = drop.p if isinstance(drop, nn.Dropout) and drop.training else 0.0
    pair = layer.lora_A[name].weight, layer.lora_B[name].weight
    return lora_linear(x, base.weight, base.bias, *pair, scale=layer.scaling[name], dropout=dropout)
