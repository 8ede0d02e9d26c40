"""CdCL's scale-bias correction."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fundusfast.errors import require
from fundusfast.nn import linear
from fundusfast.nn.overrides import is_watched
from fundusfast.nn.recompute import recomputed
from fundusfast.ops.backend import current_backend, is_exporting


class _Block(nn.Module):
    def __init__(self, dim: int, num_heads: int, mlp_ratio: float, drop: float) -> None:
        super().__init__()
        self.num_heads = num_heads
        self.norm1 = nn.LayerNorm(dim)
        self.qkv = nn.Linear(dim, 3 * dim, bias=False)
        self.proj = nn.Linear(dim, dim)
        self.norm2 = nn.LayerNorm(dim)
        self.fc1 = nn.Linear(dim, int(dim * mlp_ratio))
        self.fc2 = nn.Linear(int(dim * mlp_ratio), dim)
        self.drop = nn.Dropout(drop)

    def forward(self, x: Tensor) -> Tensor:
        x, hidden = self.before_fc2(x)
        return x + linear.call(self.fc2, hidden)

    def before_fc2(self, x: Tensor) -> tuple[Tensor, Tensor]:
        qkv = linear.call(self.qkv, self.norm1(x))
        q, k, v = qkv.unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p if self.training else 0.0)
        x = x + self.drop(linear.call(self.proj, attended.transpose(1, 2).flatten(2)))
        return x, self.drop(F.gelu(linear.call(self.fc1, self.norm2(x))))


class ScaleBiasCorrection(nn.Module):
    """Pre-norm transformer blocks over pooled tokens (B, T, dim), then their mean (B, dim).

    There is no position embedding, so the feature does not depend on where a structure lies.
    """

    def __init__(self, dim: int, depth: int = 2, num_heads: int = 8, mlp_ratio: float = 4.0, drop: float = 0.2) -> None:
        super().__init__()
        require(dim % num_heads == 0, f"num_heads ({num_heads}) must divide the number of channels ({dim})")
        self.blocks = nn.Sequential(*(_Block(dim, num_heads, mlp_ratio, drop) for _ in range(depth)))
        self.low_memory = False

    def forward(self, tokens: Tensor) -> Tensor:
        return recomputed(self, self._mean, tokens) if self.low_memory else self._mean(tokens)

    def _mean(self, tokens: Tensor) -> Tensor:
        if (current_backend() == "reference" and not is_exporting()) or tokens.is_meta or not self._ends_plainly():
            return self.blocks(tokens).mean(1)
        # The mean commutes with the last layer, which then has so few rows that a cast of its weight would not pay.
        blocks: list[Any] = list(self.blocks)
        last = blocks.pop()
        for block in blocks:
            tokens = block(tokens)
        x, hidden = last.before_fc2(tokens)
        with torch.autocast(x.device.type, enabled=False):
            return (x.mean(1) + last.fc2(hidden.mean(1).to(last.fc2.weight.dtype))).to(x.dtype)

    def _ends_plainly(self) -> bool:
        last = self.blocks[-1] if len(self.blocks) else None
        return type(last) is _Block and linear.is_plain(last.fc2) and not (is_watched(last) or is_watched(self.blocks))
