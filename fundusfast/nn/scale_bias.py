"""CdCL's scale-bias correction."""

import torch.nn.functional as F
from torch import Tensor, nn

from fundusfast.errors import require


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
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=self.drop.p if self.training else 0.0)
        x = x + self.drop(self.proj(attended.transpose(1, 2).flatten(2)))
        return x + self.fc2(self.drop(F.gelu(self.fc1(self.norm2(x)))))


class ScaleBiasCorrection(nn.Module):
    """Pre-norm transformer blocks over pooled tokens (B, T, dim), then their mean (B, dim).

    There is no position embedding, so the feature does not depend on where a structure lies.
    """

    def __init__(self, dim: int, depth: int = 2, num_heads: int = 8, mlp_ratio: float = 4.0, drop: float = 0.2) -> None:
        super().__init__()
        require(dim % num_heads == 0, f"num_heads ({num_heads}) must divide the number of channels ({dim})")
        self.blocks = nn.Sequential(*(_Block(dim, num_heads, mlp_ratio, drop) for _ in range(depth)))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.blocks(tokens).mean(1)
