"""The linear layers of CdCL's head."""

from torch import Tensor, nn

from fundusfast.nn.overrides import is_watched
from fundusfast.ops.linear import linear


def is_plain(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear and not is_watched(layer)


def call(layer: nn.Linear, x: Tensor) -> Tensor:
    """`layer(x)`. The class stays `nn.Linear`, which quantisers and PEFT look for."""
    return linear(x, layer.weight, layer.bias) if is_plain(layer) else layer(x)
