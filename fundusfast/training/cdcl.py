"""Training CdCL: target images, and their mixups with source images, in one pass."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fundusfast.data.batches import Epoch
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.diagnostics import samples
from fundusfast.evaluation.metrics import Metrics, mean_of
from fundusfast.models import CdCL, from_cdcl_authors
from fundusfast.models.checkpoints import load_strictly, read_state
from fundusfast.training.config import RunConfig
from fundusfast.training.method import Method, Stage, bce, measured_count
from fundusfast.training.settings import CdCLSettings

AUTHORS_PREPROCESSING = Preprocessing(512, 650, (0, 0, 0), (1, 1, 1), crop_margins=False, prescale=False, stretch=True)


class CdCLMethod(Method):
    settings: CdCLSettings
    optimizer_states = 1
    mixes = True  # target images with source images, if there is a source

    def __init__(self, settings: CdCLSettings) -> None:
        self.settings = settings
        self.read_tables(settings, [], settings.labels)
        self.mixup = settings.mixup if self.mixes and settings.source is not None else None
        self.streams = 1 if self.mixup is None else 2

        names = ("ratio", "scale_bias_correction", "global_branch", "average_flips")
        options: dict[str, Any] = {name: getattr(settings, name) for name in names}
        options["num_classes"] = len(settings.labels)
        state = {} if settings.weights is None else read_state(settings.weights)
        authors = any(key.startswith("classifier_gap.") for key in state)
        start: dict[str, Any] = {"pretrained": settings.pretrained, "weights": settings.weights}
        start = {"pretrained": False} if authors else start
        self.model = CdCL(settings.backbone, memory=settings.memory, **start, **options)
        if authors:
            load_strictly(self.model, from_cdcl_authors(state), settings.weights)
        preprocessing = self.read_images(settings, self.model.backbone, AUTHORS_PREPROCESSING if authors else None)
        self.config = RunConfig("cdcl", settings.backbone, options, preprocessing, [], list(settings.labels))

    def batches(self, epoch: int) -> Epoch:
        return self.sampler.images(self.manifest.split("train"), self.cohort.source if self.mixes else None, epoch)

    def stages(self, validate: Callable[[], np.ndarray]) -> Iterator[Stage]:
        yield self._stage("train", self.settings.epochs)

    def _stage(self, name: str, epochs: int) -> Stage:
        top = self.settings.lr

        def cosine(done: float) -> float:
            return top * (0.01 + 0.99 * (1 + math.cos(math.pi * done / epochs)) / 2)

        optimizer = torch.optim.SGD(self.model.parameters(), top, momentum=0.95, weight_decay=1e-4, fused=True)
        return Stage(name, epochs, optimizer, cosine, self._counts, self._loss, self.settings.patience)

    def _counts(self, labels: list[np.ndarray]) -> list[int]:
        """A mixup has a label where both of its images do."""
        return [measured_count(labels[0]), measured_count(labels[0] + labels[-1])]

    def _loss(self, images: list[Tensor], labels: list[Tensor], counts: Tensor) -> Tensor:
        logits = self.model(torch.cat(images)).chunk(len(images))
        loss = 2 * bce(logits[0], labels[0]) / counts[0]
        if self.mixup is None:
            return loss
        return loss + bce(logits[1], torch.lerp(labels[1], labels[0], self.mixup)) / counts[1]

    def quality(self, metrics: Metrics) -> float:
        """mAP, or minus the cross entropy if no validation label has both classes."""
        return mean_of(metrics, "ap") or -(mean_of(metrics, "ce") or 0.0)

    def samples(self) -> list[samples.Sample]:
        size = self.config.preprocessing
        pooling = samples.lap((2, 96, -(-size.height // 32), -(-size.width // 32)), self.settings.ratio)
        return [pooling, *samples.cnn_samples()]
