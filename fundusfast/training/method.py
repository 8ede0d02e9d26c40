"""What the loop asks of a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from timm.data import resolve_model_data_config
from torch import Tensor, nn

from fundusfast.data.batches import Epoch
from fundusfast.data.manifest import Manifest
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.data.reader import ManifestReader
from fundusfast.diagnostics.samples import Sample
from fundusfast.evaluation.metrics import Metrics
from fundusfast.training.cohort import Cohort
from fundusfast.training.config import RunConfig
from fundusfast.training.settings import Settings


@dataclass(frozen=True)
class Stage:
    name: str
    epochs: int
    optimizer: torch.optim.Optimizer
    lr: Callable[[float], float]  # of the epochs done in this stage, with their fraction
    # A loss is a sum of means. So that the parts of a batch add up to it, `counts` gives each mean's divisor from the
    # whole batch's labels, and `loss` takes a part's images and labels, and those divisors.
    counts: Callable[[list[np.ndarray]], Sequence[int]]
    loss: Callable[[list[Tensor], list[Tensor], Tensor], Tensor]
    patience: int | None = None
    batches: Callable[[int], Epoch] | None = None  # if not the method's own


class Method(ABC):
    """Reads its data, builds its model, and gives the loop batches and losses."""

    settings: Settings
    cohort: Cohort
    manifest: Manifest  # with splits and digests
    model: nn.Module
    config: RunConfig
    mixup: float | None = None
    optimizer_states: int  # tensors that the optimiser keeps for each parameter
    streams: int  # images in each of a batch's samples

    def read_tables(
        self, settings: Settings, continuous: Sequence[str], binary: Sequence[str], needs: Sequence[str] = ()
    ) -> None:
        """First of all, so that a bad table costs no download."""
        reader = ManifestReader(settings.manifest, settings.layout, [*continuous, *binary])
        self.cohort = Cohort(settings, reader.read(continuous, binary, needs), reader.problems)
        self.accept_data()

    def read_images(self, settings: Settings, backbone: Any, like: Preprocessing | None = None) -> Preprocessing:
        """Images are prepared as the backbone expects or, but for their size, `like` that."""
        timm_config = resolve_model_data_config(backbone)
        height, width = settings.image_size or timm_config["input_size"][1:]
        mean, std = tuple(timm_config["mean"]), tuple(timm_config["std"])
        preprocessing = Preprocessing(height, width, mean, std, settings.crop_margins)
        preprocessing = preprocessing if like is None else replace(like, height=height, width=width)
        self.cohort.inspect(preprocessing, cache=settings.cache and settings.loader != "dali")
        self.accept_data()
        self.sampler = self.cohort.sampler(settings.batch_size, preprocessing)
        return preprocessing

    def accept_data(self) -> None:
        """Raises if the method cannot train on the cohort as it now is."""
        self.cohort.problems.settle()
        self.cohort.require_learnable()
        self.manifest = self.cohort.manifest

    @abstractmethod
    def batches(self, epoch: int) -> Epoch:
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


def measured_count(labels: np.ndarray) -> int:
    return int((~np.isnan(labels)).sum())


def measured_sum(loss: Callable[..., Tensor], predicted: Tensor, labels: Tensor) -> Tensor:
    """The sum of an elementwise loss over the labels that are not NaN."""
    return (loss(predicted.float(), labels.nan_to_num(), reduction="none") * ~labels.isnan()).sum()


def bce(logit: Tensor, labels: Tensor) -> Tensor:
    return measured_sum(F.binary_cross_entropy_with_logits, logit, labels)
