"""CdCL: cross-domain collaborative learning for wide-field fundus images."""

from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from fundusfast.errors import InputError, require
from fundusfast.models.backbone import create_backbone
from fundusfast.nn import AdaptiveFeatureFusion, ClassifierHead, LocalAveragePool, ScaleBiasCorrection
from fundusfast.nn.efficientnet import fuse_blocks, use_channels_last
from fundusfast.nn.recompute import Memory, check_memory, set_memory
from fundusfast.ops.backend import is_exporting


class CdCL(nn.Module):
    """A CNN whose global average and scale-corrected local features are classified and fused.

    `model(images)` gives logits (B, num_classes). `backbone` is a timm name, or a module with `num_features`
    and a `forward_features()` that returns (B, C, H, W); its inverted-residual blocks are fused in place.
    `ratio` is the paper's r: 3 for wide-field images, 4 for ultra-wide-field ones.
    `scale_bias_correction=False` and `global_branch=False` are its ablations.
    With `average_flips`, eval mode averages the logits of an image and its three mirror images.
    `weights` is a file with the backbone's, to load instead of the published ones.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "efficientnet_b3_pruned",
        num_classes: int = 3,
        ratio: float = 4,
        pretrained: bool = True,
        memory: Memory = "normal",
        *,
        scale_bias_correction: bool = True,
        global_branch: bool = True,
        average_flips: bool = False,
        num_heads: int = 8,
        drop_rate: float = 0.2,
        drop_path_rate: float = 0.2,
        weights: str | Path | None = None,
    ) -> None:
        super().__init__()
        check_memory(memory)
        require(num_classes >= 1, f"num_classes must be at least 1, not {num_classes}")
        require(scale_bias_correction or global_branch, "CdCL needs the scale-bias correction or the global branch")
        if isinstance(backbone, str):
            backbone = _create(backbone, pretrained, weights, drop_path_rate)
        else:
            require(weights is None, "weights applies to a backbone given by name; a module has its own")
        usable = hasattr(backbone, "forward_features") and hasattr(backbone, "num_features")
        require(usable, "backbone must be a timm name, or a module with forward_features() and num_features")
        self.backbone: Any = backbone
        if isinstance(backbone, nn.Module):
            fuse_blocks(backbone)
        if memory == "low":
            set_memory(backbone, memory)

        self.dim = dim = cast(int, backbone.num_features)
        self.global_branch = global_branch
        self.average_flips = average_flips
        self.pool = LocalAveragePool(ratio, return_mean=True)
        self.correction = (
            ScaleBiasCorrection(dim, num_heads=num_heads, drop=drop_rate) if scale_bias_correction else None
        )
        if self.correction is not None:
            self.correction.low_memory = memory == "low"
        head = AdaptiveFeatureFusion if scale_bias_correction and global_branch else ClassifierHead
        self.head = head(dim, num_classes, drop=drop_rate)

    def forward(self, images: Tensor) -> Tensor:
        if self.training or not self.average_flips:
            return self._logits(images)
        views = [images, *(images.flip(axes) for axes in ([2], [3], [2, 3]))]
        if is_exporting():  # as four passes, the layers would share their weights, which int8 cannot convert
            return self._logits(torch.cat(views)).unflatten(0, (len(views), -1)).mean(0)
        return torch.stack([self._logits(view) for view in views]).mean(0)

    def _logits(self, images: Tensor) -> Tensor:
        return self.forward_head(self.backbone.forward_features(images))

    def forward_head(self, features: Tensor) -> Tensor:
        """The backbone's map (B, C, H, W) -> logits."""
        if features.dim() != 4 or features.shape[1] != self.dim:
            raise InputError(f"the backbone must give a (B, {self.dim}, H, W) map, not {tuple(features.shape)}")
        if self.correction is None:
            return self.head(features.mean((2, 3)))
        tokens, mean = self.pool(features)
        local = self.correction(tokens)
        return self.head(mean, local) if self.global_branch else self.head(local)


def _create(name: str, pretrained: bool, weights: str | Path | None, drop_path_rate: float) -> nn.Module:
    try:
        backbone = create_backbone(name, pretrained, weights, drop_path_rate=drop_path_rate)
    except InputError as error:
        if "drop_path_rate" not in str(error):
            raise
        backbone = create_backbone(name, pretrained, weights)  # DenseNet and other older CNNs have no drop-path
    # Some timm CNNs keep layers after pooling, which CdCL never runs; DDP would wait for their gradients.
    for part in ("head", "pre_logits"):
        if isinstance(unused := getattr(backbone, part, None), nn.Module):
            unused.requires_grad_(False)
    use_channels_last(backbone)
    return backbone
