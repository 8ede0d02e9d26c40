"""Training CdCL: target images, and their mixups with source images, in one pass."""

import logging
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fundusfast.data.images import check_images
from fundusfast.data.manifest import Manifest, read_manifest
from fundusfast.data.patients import with_splits
from fundusfast.diagnostics import samples
from fundusfast.errors import require
from fundusfast.evaluation.metrics import Metrics, mean_of
from fundusfast.models import CdCL
from fundusfast.training.config import RunConfig
from fundusfast.training.method import (
    Batch,
    Method,
    Stage,
    augmentation_for,
    bce,
    preprocessing_for,
    require_learnable,
    shuffled_chunks,
)
from fundusfast.training.settings import CdCLSettings

logger = logging.getLogger("fundusfast")


class CdCLMethod(Method):
    def __init__(self, settings: CdCLSettings) -> None:
        self.settings = settings
        manifest = with_splits(
            read_manifest(settings.manifest, binary=settings.labels), settings.labels, settings.split_seed
        )
        require_learnable(manifest)
        self.manifest = check_images(manifest)
        self.source = None if settings.source is None else self._read_source(settings.source)
        self.mixup = None if self.source is None else settings.mixup
        self.images_per_step = settings.batch_size * (1 if self.source is None else 2)

        names = ("ratio", "scale_bias_correction", "global_branch", "average_flips")
        options: dict[str, Any] = {name: getattr(settings, name) for name in names}
        options["num_classes"] = len(settings.labels)
        self.model = CdCL(settings.backbone, pretrained=settings.pretrained, memory=settings.memory, **options)
        preprocessing = preprocessing_for(self.model.backbone, settings)
        self.config = RunConfig("cdcl", settings.backbone, options, preprocessing, [], list(settings.labels))

    def _read_source(self, path: Path) -> Manifest:
        """The source's train split if it has splits, less any patient with an image that the target holds out."""
        source = read_manifest(path, binary=self.settings.labels)
        source = check_images(source.split("train") if source.has("split") else source)
        target = self.manifest.rows
        leaks = source.of_patients_with(set(target["digest"][target["split"] != "train"]))
        if leaks.any():
            logger.info("Left out %d source images of patients in the target's val or test split", leaks.sum())
        require(not leaks.all(), f"{path} has no image to train on")
        return source.where(~leaks)

    def batches(self, epoch: int) -> list[Batch]:
        seed, canvas = self.settings.seed, self.config.preprocessing
        augmentation = augmentation_for(self.settings)
        domains = [self.manifest.split("train")] + ([] if self.source is None else [self.source])
        chunks = shuffled_chunks(len(domains[0]), self.settings.batch_size, [seed, epoch])
        batches = [Batch([], []) for _ in chunks]
        for stream, domain in enumerate(domains):
            paths, labels, chosen = domain.paths, domain.labels.to_numpy(np.float32), np.arange(len(domains[0]))
            if stream:  # the source image of each target image
                chosen = np.resize(np.random.default_rng([seed, epoch, 3]).permutation(len(domain)), len(chosen))
            for batch, chunk in zip(batches, chunks, strict=True):
                batch.streams.append(augmentation.views(paths, chosen[chunk], [seed, epoch, 1 + stream], canvas))
                batch.labels.append(labels[chosen[chunk]])
        return batches

    def stages(self, validate: Callable[[], np.ndarray]) -> Iterator[Stage]:
        top, epochs = self.settings.lr, self.settings.epochs

        def cosine(done: float) -> float:
            return top * (0.01 + 0.99 * (1 + math.cos(math.pi * done / epochs)) / 2)

        optimizer = torch.optim.SGD(self.model.parameters(), top, momentum=0.95, weight_decay=1e-4, fused=True)
        yield Stage("train", epochs, optimizer, cosine, self._loss, self.settings.patience)

    def _loss(self, images: list[Tensor], labels: list[Tensor]) -> Tensor:
        logits = self.model(torch.cat(images)).chunk(len(images))
        loss = 2 * bce(logits[0], labels[0])
        return loss if self.mixup is None else loss + bce(logits[1], torch.lerp(labels[1], labels[0], self.mixup))

    def quality(self, metrics: Metrics) -> float:
        """mAP, or minus the cross entropy if no validation label has both classes."""
        return mean_of(metrics, "ap") or -(mean_of(metrics, "ce") or 0.0)

    def samples(self) -> list[samples.Sample]:
        size = self.config.preprocessing
        pooling = samples.lap((2, 96, -(-size.height // 32), -(-size.width // 32)), self.settings.ratio)
        return [pooling, *samples.cnn_samples()]
