"""Backbones from timm."""

from typing import Any

import timm
from torch import nn

from fundusfast.errors import InputError


def create_backbone(name: str, pretrained: bool, **options: Any) -> nn.Module:
    """A timm model without its classifier. Weights load strictly, so the result is never partly random."""
    try:
        # Asking timm for num_classes=0 would make it skip weights that do not fit, with only a log line.
        model = timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm and the hub client raise a dozen types
        hint = " For random weights, turn `pretrained` off." if pretrained and timm.is_model(name) else ""
        raise InputError(f"cannot load the backbone {name!r}: {error}.{hint}") from error
    model.reset_classifier(0)
    return model.train()  # timm hands over its pruned models in eval mode
