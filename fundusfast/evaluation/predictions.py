"""A model's outputs for each image of a manifest."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from fundusfast.data.augmentation import Views
from fundusfast.data.loader import Loader
from fundusfast.data.manifest import Manifest
from fundusfast.errors import TrainingError
from fundusfast.models import BothEyes
from fundusfast.nn import AdaptiveFeatureFusion
from fundusfast.progress import track


def forward(model: nn.Module, images: Tensor, eye: Tensor) -> Tensor:
    return torch.cat(model.forward_eyes(images, eye), 1) if isinstance(model, BothEyes) else model(images)


@contextmanager
def without_tf32() -> Iterator[None]:
    """cuDNN's default for float32 convolutions would put a GPU's predictions 1e-3 from a CPU's and an export's."""
    convolutions = cast(Any, torch.backends.cudnn).conv
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


@contextmanager
def fusion_weights(model: nn.Module) -> Iterator[list[float]]:
    """Collects the weight of CdCL's local branch in each image's prediction, or in each of its mirrored views."""
    found: list[float] = []

    def note(head: AdaptiveFeatureFusion, features: tuple[Tensor, ...]) -> None:
        found.extend(head.weights(*features)[:, 1].tolist())

    fuses = isinstance(model.head, AdaptiveFeatureFusion)
    with model.get_submodule("head").register_forward_pre_hook(note) if fuses else nullcontext():
        yield found


@torch.no_grad()
@without_tf32()
def predict(
    model: nn.Module, manifest: Manifest, loader: Loader, batch_size: int, dtype: torch.dtype = torch.float32
) -> np.ndarray:
    """(images, labels): the continuous labels' predictions, then the binary labels' logits."""
    model.eval()
    files, eyes = manifest.files, torch.from_numpy(manifest.eyes).to(loader.device)
    starts = range(0, len(files), batch_size)
    pieces = []
    loaded = track(loader([Views.plain(files[i : i + batch_size])] for i in starts), "Predicting", len(starts))
    for (images,), eye in zip(loaded, eyes.split(batch_size), strict=True):
        with torch.autocast(loader.device.type, dtype, enabled=dtype != torch.float32):
            pieces.append(forward(model, images, eye).float())
    outputs = torch.cat(pieces).cpu().double().numpy()
    if not np.isfinite(outputs).all():
        image = manifest.rows["image"].iloc[np.isfinite(outputs).all(1).argmin()]
        raise TrainingError(f"the model's output for {image} is not finite; train with a lower learning rate")
    return outputs
