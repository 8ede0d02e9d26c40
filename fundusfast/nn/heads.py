"""CdCL's classifiers, and the fusion of their logits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fundusfast.nn import linear


class ClassifierHead(nn.Module):
    def __init__(self, dim: int, num_classes: int, hidden: int = 128, drop: float = 0.2) -> None:
        super().__init__()
        self.fc1 = nn.Linear(dim, hidden)
        self.drop = nn.Dropout(drop)
        self.fc2 = nn.Linear(hidden, num_classes)

    def forward(self, feature: Tensor) -> Tensor:
        return linear.call(self.fc2, self.drop(F.gelu(linear.call(self.fc1, feature))))


class AdaptiveFeatureFusion(nn.Module):
    """A head for each of `num_features` features (B, dim); a shared scorer weights the heads' logits."""

    def __init__(self, dim: int, num_classes: int, num_features: int = 2, drop: float = 0.2) -> None:
        super().__init__()
        self.heads = nn.ModuleList(ClassifierHead(dim, num_classes, drop=drop) for _ in range(num_features))
        self.norm = nn.LayerNorm(dim)
        self.fc1 = nn.Linear(dim, max(1, dim // 8))
        # The softmax cancels a bias on the score, so there is none to train.
        self.fc2 = nn.Linear(max(1, dim // 8), 1, bias=False)

    def weights(self, *features: Tensor) -> Tensor:
        """The share of each feature, (B, num_features)."""
        return self.fc2(self.fc1(self.norm(torch.stack(features, dim=1))).tanh()).squeeze(2).softmax(1)

    def forward(self, *features: Tensor) -> Tensor:
        logits = torch.stack([head(x) for head, x in zip(self.heads, features, strict=True)], dim=1)
        return (self.weights(*features)[:, :, None] * logits).sum(1)
