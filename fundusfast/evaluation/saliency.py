"""Where a model looked, by Grad-CAM, drawn over what it saw."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from torch import Tensor

from fundusfast.data.contact_sheet import Strip, draw_sheet
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.evaluation.predictions import forward
from fundusfast.models import BothEyesCNN, CdCL
from fundusfast.ops import use_backend

_TILE, _ACROSS = 512, 4  # pixels, and pictures in a strip


def saliency(model: Any, images: Tensor, eye: Tensor) -> Tensor:
    """(images, labels, rows, columns): how much each place raises each output, of a model in eval mode.

    It is the gradient times the activation, summed over channels: of a CNN's last map, or of the tokens that enter a
    ViT's last block. Under global average pooling that is Grad-CAM.
    """
    if isinstance(model, CdCL | BothEyesCNN):
        with torch.no_grad():
            features = model.backbone.forward_features(images)
        with torch.enable_grad(), use_backend("reference"):
            outputs = model.forward_head(features.requires_grad_())
            return _contributions(outputs, features).sum(2)
    with _tokens_entering(model.blocks[-1].norm1) as found, torch.enable_grad(), use_backend("reference"):
        outputs = forward(model, images, eye)
        patches = _contributions(outputs, found[0]).sum(3)[:, :, model.backbone.num_prefix_tokens :]
    return patches.unflatten(2, model.backbone.patch_embed.grid_size)


@contextmanager
def _tokens_entering(norm: torch.nn.Module) -> Iterator[list[Tensor]]:
    """As the attention gets them. Before the norm, gradient times activation would sum to zero."""
    found: list[Tensor] = []

    def keep(_: Any, __: Any, tokens: Tensor) -> Tensor:
        found.append(tokens.detach().requires_grad_())
        return found[0]

    with norm.register_forward_hook(keep):
        yield found


def _contributions(outputs: Tensor, activations: Tensor) -> Tensor:
    gradients = [torch.autograd.grad(column.sum(), activations, retain_graph=True)[0] for column in outputs.unbind(1)]
    return torch.stack(gradients, 1) * activations.detach()[:, None]


def write_overlay(
    path: Path, model: Any, image: Tensor, eye: Tensor, canvas: Preprocessing, values: Mapping[str, float]
) -> None:
    """A PNG of a batch of one image, with a panel for each label in `values`."""
    maps = F.interpolate(saliency(model, image, eye), canvas.shape[:2], mode="bicubic")[0].relu()
    heats = (maps / maps.amax((1, 2), keepdim=True).clamp_min(1e-20)).cpu().numpy()
    picture = (image[0].permute(1, 2, 0).cpu().numpy() * np.array(canvas.std) + np.array(canvas.mean)).clip(0, 1)
    grey = picture.mean(2, keepdims=True)  # a retina's own reds would pass for heat
    panels = [picture, *(grey + 0.7 * heat[..., None] * (colormaps["turbo"](heat)[..., :3] - grey) for heat in heats)]
    shown = (255 * np.stack(panels)).round().astype(np.uint8)
    captions = ["As the model saw it", *(f"{label} {value:.3g}" for label, value in values.items())]
    strips = [Strip("", shown[at : at + _ACROSS], captions[at : at + _ACROSS]) for at in range(0, len(shown), _ACROSS)]
    draw_sheet(path, strips, _TILE)
