"""The layers of a ViT block as plain records, which the fused ops and their leaves take.

Shapes use B images, T tokens and D channels; a linear layer maps K features to P equal parts of N.
"""

from typing import NamedTuple

from torch import Tensor


class Lora(NamedTuple):
    """Adds scale · (x ⊙ keep[j]) a[j]ᵀ b[j]ᵀ to part `parts[j]` of a linear layer's output."""

    a: Tensor  # (G, R, K)
    b: Tensor  # (G, N, R)
    keep: Tensor | None  # (G, ..., K), boolean: the dropout masks
    scale: float
    parts: tuple[int, ...] = (0,)
    seed: Tensor | None = None  # a block is given this and the dropout rate, and makes `keep` in each pass
    dropout: float = 0.0


class Linear(NamedTuple):
    weight: Tensor  # (P·N, K)
    bias: Tensor | None
    lora: Lora | None = None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class Adapter(NamedTuple):
    """scale · up(relu(down(x))), with the weights of each image's eye, out of E. It is W units wide."""

    down_weight: Tensor  # (E, W, D)
    down_bias: Tensor  # (E, W)
    up_weight: Tensor  # (E, D, W)
    up_bias: Tensor  # (E, D)
    eye: Tensor  # (B,)
    scale: float


class Block(NamedTuple):
    """A pre-norm transformer block. Only LoRA and the adapter train.

    A gain is LayerScale times drop-path's draw, and broadcasts to (B, 1, D).
    """

    norm1: Norm
    qkv: Linear
    heads: int
    proj: Linear
    gain1: Tensor | None
    adapter: Adapter | None
    norm2: Norm
    fc1: Linear
    fc2: Linear
    gain2: Tensor | None

    def linears(self) -> tuple[Linear, ...]:
        return self.qkv, self.proj, self.fc1, self.fc2

    def frozen(self) -> list[Tensor | None]:
        layers: tuple[Norm | Linear, ...] = (self.norm1, self.norm2, *self.linears())
        return [self.gain1, self.gain2, *(x.weight for x in layers), *(x.bias for x in layers)]

    def trained(self) -> list[Tensor]:
        """In the order of the fields."""
        qkv, proj, fc1, fc2 = ([] if x.lora is None else [x.lora.a, x.lora.b] for x in self.linears())
        return [*qkv, *proj, *([] if self.adapter is None else self.adapter[:4]), *fc1, *fc2]
