"""Reading PEFT's LoRA layers. Merging, disabling and switching adapters can happen at any time, so each call reads."""

import sys
from typing import Any

from torch import Tensor, nn

from fundusfast.nn.overrides import is_watched
from fundusfast.ops import lora_linear

PEFT_LAYERS = "peft.tuners.lora.layer"


def is_lora(layer: nn.Module) -> bool:
    peft = sys.modules.get(PEFT_LAYERS)  # a model with PEFT layers has imported it
    return peft is not None and isinstance(layer, peft.LoraLayer)


def obstacle(layer: Any) -> str | None:
    """Why our ops would not compute what PEFT does for this layer, as it is set up now."""
    if type(layer) is not sys.modules[PEFT_LAYERS].Linear:
        return "it is not a plain LoRA Linear"
    if layer.merged and layer.disable_adapters:
        return "PEFT is about to unmerge it"
    names, parts = _active(layer), [layer.base_layer]
    if len(names) > 1:
        return f"{len(names)} adapters are active"
    for name in names:
        if name in layer.lora_variant:
            return "it is a LoRA variant, such as DoRA"
        parts += [layer.lora_A[name], layer.lora_B[name], layer.lora_dropout[name]]
    if any(type(part) is not nn.Linear for part in parts[:3]) or any(part.bias is not None for part in parts[1:3]):
        return "its base layer or its LoRA pair is not a plain linear map"
    if any(is_watched(part) for part in parts):
        return "hooks on its parts would not be called"
    return None


def read(layer: Any) -> tuple[Tensor, Tensor, float, float] | None:
    """A, B, the scale and the dropout rate of a layer with no obstacle; None if it is only its base layer now."""
    for name in _active(layer):
        drop = layer.lora_dropout[name]
        rate = drop.p if isinstance(drop, nn.Dropout) and drop.training else 0.0
        return layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], rate
    return None


def lora_forward(layer: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    lora = None if args or kwargs or obstacle(layer) else read(layer)
    if lora is None:
        return type(layer).forward(layer, x, *args, **kwargs)
    a, b, scale, dropout = lora
    return lora_linear(x, layer.base_layer.weight, layer.base_layer.bias, a, b, scale=scale, dropout=dropout)


def _active(layer: Any) -> list[str]:
    if layer.merged or layer.disable_adapters:
        return []
    return [name for name in layer.active_adapters if name in layer.lora_A]
