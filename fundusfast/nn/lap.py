"""Local average pooling as a module."""

from torch import Tensor, nn

from fundusfast.errors import require
from fundusfast.ops import lap_flatten


class LocalAveragePool(nn.Module):
    """(B, C, H, W) -> tokens (B, T, C); with `return_mean`, also the global average (B, C)."""

    def __init__(self, ratio: float = 4, return_mean: bool = False) -> None:
        super().__init__()
        require(ratio >= 1, f"ratio must be at least 1, not {ratio}")
        self.ratio = ratio
        self.return_mean = return_mean

    def forward(self, features: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        tokens, mean = lap_flatten(features, self.ratio, return_mean=True)
        return (tokens, mean) if self.return_mean else tokens

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}"
