"""What the loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from fundusfast.data.augmentation import Augmentation, Views
from fundusfast.data.manifest import Manifest
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.diagnostics.samples import Sample
from fundusfast.errors import require
from fundusfast.evaluation.metrics import Metrics
from fundusfast.training.config import RunConfig
from fundusfast.training.settings import Settings


@dataclass(frozen=True)
class Batch:
    streams: list[Views]
    labels: list[np.ndarray]


@dataclass(frozen=True)
class Stage:
    name: str
    epochs: int
    optimizer: torch.optim.Optimizer
    lr: Callable[[float], float]  # of the epochs done in this stage, with their fraction
    loss: Callable[[list[Tensor], list[Tensor]], Tensor]  # of a batch's images and labels
    patience: int | None = None


class Method(ABC):
    """Reads its data, builds its model, and gives the loop batches and losses."""

    manifest: Manifest  # with splits and digests
    model: nn.Module
    config: RunConfig
    mixup: float | None = None
    images_per_step: int

    @abstractmethod
    def batches(self, epoch: int) -> list[Batch]:
        """An epoch of training, decided by the seed and `epoch` alone."""

    @abstractmethod
    def stages(self, validate: Callable[[], np.ndarray]) -> Iterator[Stage]:
        """Each stage is asked for once the one before it has ended. `validate` predicts the validation split."""

    @abstractmethod
    def quality(self, metrics: Metrics) -> float:
        """Of the validation metrics; the epoch where it is highest is kept."""

    def fit_joint(self, outputs: np.ndarray) -> dict[str, Any] | None:
        """`RunConfig.joint`, from the final model's outputs on the validation split."""
        return None

    @abstractmethod
    def samples(self) -> list[Sample]:
        """Calls of the ops that this run relies on, to check on a GPU before the first step."""


def preprocessing_for(backbone: Any, settings: Settings) -> Preprocessing:
    timm_config = resolve_model_data_config(backbone)
    height, width = settings.image_size or timm_config["input_size"][1:]
    return Preprocessing(height, width, tuple(timm_config["mean"]), tuple(timm_config["std"]))


def augmentation_for(settings: Settings) -> Augmentation:
    if not settings.augment:
        return Augmentation()
    return Augmentation(settings.rotation, settings.flip, settings.crop, settings.jitter)


def require_learnable(manifest: Manifest) -> None:
    for split in ("train", "val"):
        require(len(manifest.split(split)) > 0, f"{manifest.source} has no images in the {split} split")
    for name, values in manifest.split("train").labels.items():
        require(
            values.nunique() > 1, f"{manifest.source}: {name} needs at least two different values in the train split"
        )
    require(manifest.split("val").labels.notna().any(axis=None), f"{manifest.source} has no labels in the val split")


def shuffled_chunks(count: int, size: int, key: Sequence[int]) -> list[np.ndarray]:
    return np.split(np.random.default_rng(key).permutation(count), range(size, count, size))


def measured_mean(loss: Callable[..., Tensor], predicted: Tensor, labels: Tensor) -> Tensor:
    """The mean of an elementwise loss over the labels that are not NaN."""
    seen = ~labels.isnan()
    return (loss(predicted.float(), labels.nan_to_num(), reduction="none") * seen).sum() / seen.sum().clamp_min(1)


def bce(logit: Tensor, labels: Tensor) -> Tensor:
    return measured_mean(F.binary_cross_entropy_with_logits, logit, labels)
