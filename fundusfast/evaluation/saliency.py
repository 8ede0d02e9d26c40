"""Where a model looked, drawn over what it saw."""

import math
from collections.abc import Mapping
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
_STEPS = 8  # from darkness to the image


def saliency(model: Any, images: Tensor, eye: Tensor) -> Tensor:
    """(images, labels, rows, columns): how much each place raises each output, of a model in eval mode.

    For a CNN it is the gradient times its last map, summed over channels, which under global average pooling is
    Grad-CAM. A ViT gathers what it found in the tokens of empty patches, so its inner layers would point at the black
    corners. It gets integrated gradients instead, from the image's darkest colour, summed over each patch.
    """
    if isinstance(model, CdCL | BothEyesCNN):
        with torch.no_grad():
            features = model.backbone.forward_features(images)
        with torch.enable_grad(), use_backend("reference"):
            outputs = model.forward_head(features.requires_grad_())
            return (_gradients(outputs, features) * features.detach()[:, None]).sum(2)
    grid, dark = model.backbone.patch_embed.grid_size, images.amin((2, 3), keepdim=True)
    gradients: Any = 0
    with torch.enable_grad(), use_backend("reference"):
        for step in range(_STEPS):
            between = dark.lerp(images, (step + 0.5) / _STEPS).requires_grad_()
            gradients += _gradients(forward(model, between, eye), between) / _STEPS
    by_pixel = (gradients * (images - dark)[:, None]).sum(2)
    return F.adaptive_avg_pool2d(by_pixel, grid) * (images[0, 0].numel() / math.prod(grid))


def _gradients(outputs: Tensor, of: Tensor) -> Tensor:
    return torch.stack([torch.autograd.grad(column.sum(), of, retain_graph=True)[0] for column in outputs.unbind(1)], 1)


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
