"""Models that score both eyes: what they share, and the one on a CNN."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fundusfast.errors import InputError, require
from fundusfast.models.backbone import create_backbone
from fundusfast.nn.efficientnet import fuse_blocks, use_channels_last
from fundusfast.nn.recompute import Memory, check_memory, set_memory


class BothEyes(nn.Module):
    """`model(left, right)` gives `mean` and `logit`, each (patients, 2 × labels): left eye, then right.

    The head works on standardised labels; after `set_label_scale`, `mean` is in the labels' units.
    """

    label_mean: Tensor
    label_std: Tensor
    head_adapter: nn.Module | None

    def _add_head(self, dim: int, num_continuous: int, num_binary: int, **factory: Any) -> None:
        require(
            min(num_continuous, num_binary) >= 0 < num_continuous + num_binary, f"{type(self).__name__} needs a label"
        )
        self.head = nn.Linear(dim, num_continuous + num_binary, **factory)
        self.register_buffer("label_mean", torch.zeros(num_continuous, **factory))
        self.register_buffer("label_std", torch.ones(num_continuous, **factory))

    def set_label_scale(self, mean: Sequence[float], std: Sequence[float]) -> None:
        """The training set's mean and standard deviation of each continuous label."""
        require(len(mean) == len(std) == len(self.label_mean), "give a mean and a std for each continuous label")
        require(all(s > 0 for s in std), f"std must be positive, not {std}")
        self.label_mean.copy_(torch.as_tensor(mean))
        self.label_std.copy_(torch.as_tensor(std))

    def forward(self, left: Tensor | None, right: Tensor | None) -> tuple[Tensor, Tensor]:
        """An eye may be None, and its columns are then NaN."""
        given = [images for images in (left, right) if images is not None]
        require(len(given) > 0, "give the images of at least one eye")
        if given[0].shape != given[-1].shape:
            shapes = f"{tuple(given[0].shape)} and {tuple(given[1].shape)}"
            raise InputError(f"left and right must have one shape, not {shapes}")
        patients = given[0].shape[0]
        first_right = 0 if left is None else patients
        eye = (torch.arange(len(given) * patients, device=given[0].device) >= first_right).long()
        outputs = self.forward_eyes(torch.cat(given) if len(given) > 1 else given[0], eye)
        absent = (0, 0, patients - first_right, first_right)
        both = outputs if len(given) > 1 else [F.pad(t, absent, value=torch.nan) for t in outputs]
        mean, logit = (torch.cat([t[:patients], t[patients:]], dim=1) for t in both)
        return mean, logit

    def forward_eyes(self, images: Tensor, eye: Tensor) -> tuple[Tensor, Tensor]:
        """`mean` and `logit` (images, labels) for images in any order; `eye` is 0 for left and 1 for right."""
        return self._score(self._pooled(images, eye), eye)

    def _score(self, feature: Tensor, eye: Tensor | None) -> tuple[Tensor, Tensor]:
        # The head stays out of half precision: at 26 mm, bfloat16 resolves only 0.125 mm.
        dtype = torch.promote_types(self.head.weight.dtype, torch.float32)
        with torch.autocast(feature.device.type, enabled=False):
            feature = feature.to(dtype)
            if self.head_adapter is not None:
                feature = self.head_adapter(feature[:, None], eye)[:, 0]
            out = F.linear(feature, self.head.weight.to(dtype), self.head.bias.to(dtype))
        continuous = self.label_mean.shape[0]
        return out[:, :continuous] * self.label_std + self.label_mean, out[:, continuous:]

    def _pooled(self, images: Tensor, eye: Tensor) -> Tensor:
        raise NotImplementedError


class BothEyesCNN(BothEyes):
    """A timm CNN, all of it trained, with one head for either eye: a baseline for the copula loss."""

    def __init__(
        self,
        backbone: str,
        pretrained: bool = True,
        memory: Memory = "normal",
        *,
        num_continuous: int = 1,
        num_binary: int = 1,
        weights: str | Path | None = None,
    ) -> None:
        super().__init__()
        check_memory(memory)
        self.backbone: Any = cast(Any, create_backbone(backbone, pretrained, weights))
        require(not isinstance(self.backbone, VisionTransformer), f"the backbone {backbone!r} is a ViT, not a CNN")
        fuse_blocks(self.backbone)
        use_channels_last(self.backbone)
        if memory == "low":
            set_memory(self.backbone, memory)
        self.head_adapter = None
        self._add_head(self.backbone.head_hidden_size, num_continuous, num_binary)

    def forward_head(self, features: Tensor) -> Tensor:
        """The backbone's map -> each image's means, then its logits."""
        return torch.cat(self._score(self.backbone.forward_head(features), None), 1)

    def _pooled(self, images: Tensor, eye: Tensor) -> Tensor:
        return self.backbone(images)
