"""Training OU-CoViT: warm up under MSE + BCE, estimate σ and Γ, then train under the copula loss."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.copula import CopulaFit, fit_copula
from fundusfast.copula.fit import MIN_PATIENTS
from fundusfast.data.augmentation import Augmentation
from fundusfast.data.images import check_images
from fundusfast.data.manifest import EYES, Manifest, read_manifest
from fundusfast.data.patients import by_pair, pair_eyes, with_splits
from fundusfast.diagnostics import samples
from fundusfast.errors import require
from fundusfast.evaluation.metrics import Metrics
from fundusfast.models import OUCoViT
from fundusfast.nn import CopulaLoss
from fundusfast.training.config import RunConfig
from fundusfast.training.method import (
    Batch,
    Method,
    Stage,
    bce,
    measured_mean,
    preprocessing_for,
    require_learnable,
    shuffled_chunks,
)
from fundusfast.training.settings import OUCoViTSettings

logger = logging.getLogger("fundusfast")
# No flip, which would turn a left eye into a right one, and no zoom: scale is the cue for axial length.
AUGMENTATION = Augmentation(rotation=10, jitter=0.1)


class OUCoViTMethod(Method):
    model: OUCoViT

    def __init__(self, settings: OUCoViTSettings) -> None:
        self.settings = settings
        continuous, binary = list(settings.continuous), list(settings.binary)
        manifest = read_manifest(settings.manifest, continuous, binary, needs=("patient", "eye"))
        manifest = with_splits(manifest, binary, settings.split_seed)
        require_learnable(manifest)
        if settings.copula != "none":
            self._require_fit_possible(manifest.split("val"))
        self.manifest = check_images(manifest)
        self.images_per_step = 2 * settings.batch_size

        names = ("rank", "alpha", "targets", "lora_dropout", "adapter_width", "image_size")
        options: dict[str, Any] = {name: getattr(settings, name) for name in names}
        options["adapter"] = None if settings.adapter == "none" else settings.adapter
        options |= {"num_continuous": len(continuous), "num_binary": len(binary)}
        self.model = OUCoViT(settings.backbone, pretrained=settings.pretrained, memory=settings.memory, **options)
        values = manifest.split("train").labels[continuous]
        self.model.set_label_scale(values.mean().tolist(), values.std().tolist())
        scale = {name: {"mean": float(values[name].mean()), "std": float(values[name].std())} for name in continuous}
        preprocessing = preprocessing_for(self.model.backbone, settings)
        self.config = RunConfig("oucovit", settings.backbone, options, preprocessing, continuous, binary, scale)

    def _require_fit_possible(self, val: Manifest) -> None:
        """Finds out now what `fit_copula` would refuse after the warm-up."""
        advice = "to estimate the copula; add patients, or train with `--copula none`"
        for eye in EYES:
            for name, values in val.where(val.rows["eye"] == eye).labels.items():
                where = f"{val.source}: {name} of the {eye} eye"
                require(
                    values.count() >= MIN_PATIENTS, f"{where} needs {MIN_PATIENTS} values in the val split {advice}"
                )
                require(values.nunique() > 1, f"{where} needs two different values in the val split {advice}")
        if self.settings.copula == "paper":
            y_continuous, _ = self._paired(val.labels.to_numpy(), pair_eyes(val))
            complete = (~np.isnan(y_continuous)).all(1) & (pair_eyes(val) >= 0).all(1)
            require(complete.sum() >= MIN_PATIENTS, f"{val.source} needs {MIN_PATIENTS} complete val patients {advice}")

    def _paired(self, values: np.ndarray, pairs: np.ndarray) -> list[np.ndarray]:
        """Per-image values -> their continuous and binary parts, a row per pair of eyes."""
        return [by_pair(part, pairs).astype(np.float32) for part in np.hsplit(values, [len(self.settings.continuous)])]

    def batches(self, epoch: int) -> list[Batch]:
        train, seed = self.manifest.split("train"), self.settings.seed
        augmentation = AUGMENTATION if self.settings.augment else Augmentation()
        paths, pairs = train.paths, pair_eyes(train)
        labels = self._paired(train.labels.to_numpy(), pairs)
        # The other eye stands in for an absent one. Its labels are NaN, so it adds nothing to the loss.
        images = np.where(pairs < 0, pairs[:, ::-1], pairs)
        return [
            Batch(
                [
                    augmentation.views(paths, eye, [seed, epoch, 1], self.config.preprocessing)
                    for eye in images[chunk].T
                ],
                [part[chunk] for part in labels],
            )
            for chunk in shuffled_chunks(len(pairs), self.settings.batch_size, [seed, epoch])
        ]

    def stages(self, validate: Callable[[], np.ndarray]) -> Iterator[Stage]:
        settings = self.settings
        yield self._stage("warm-up", settings.warmup_epochs, settings.lr, self._empirical_loss)
        lr = settings.final_lr or settings.lr
        if settings.copula == "none":
            yield self._stage("no copula", settings.epochs, lr, self._empirical_loss)
            return
        val = self.manifest.split("val")
        pairs = pair_eyes(val)
        mean, logit = self._paired(validate(), pairs)
        y_continuous, y_binary = self._paired(val.labels.to_numpy(), pairs)
        fit = fit_copula(mean, logit, y_continuous, y_binary, settings.copula)
        self._record(fit)
        copula = CopulaLoss(fit.sigma, fit.gamma).to(self.model.label_std.device)
        yield self._stage("copula", settings.epochs, lr, lambda images, labels: copula(*self.model(*images), *labels))

    def _record(self, fit: CopulaFit) -> None:
        self.config = replace(self.config, sigma=fit.sigma.tolist(), gamma=fit.gamma.tolist())
        order = [
            f"{name} {eye}" for names in (self.config.continuous, self.config.binary) for eye in EYES for name in names
        ]
        sigma, gamma = (np.array2string(t.numpy(), precision=2, floatmode="fixed") for t in (fit.sigma, fit.gamma))
        logger.info("Copula over %s: sigma %s, gamma\n%s", ", ".join(order), sigma, gamma)

    def _stage(self, name: str, epochs: int, lr: float, loss: Callable[..., Tensor]) -> Stage:
        optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], lr, fused=True)
        return Stage(name, epochs, optimizer, lambda done: lr if done < self.settings.lr_drop else lr / 10, loss)

    def _empirical_loss(self, images: list[Tensor], labels: list[Tensor]) -> Tensor:
        mean, logit = self.model(*images)
        std = self.model.label_std.repeat(2)
        return measured_mean(F.mse_loss, mean / std, labels[0] / std) + bce(logit, labels[1])

    def quality(self, metrics: Metrics) -> float:
        """Minus the sum of each label's standardised MSE or cross entropy."""
        squared = [(metrics[name]["mse"] or 0.0) / scale["std"] ** 2 for name, scale in self.config.label_scale.items()]
        return -sum(squared) - sum(metrics[name]["ce"] or 0.0 for name in self.config.binary)

    def samples(self) -> list[samples.Sample]:
        settings, shape = self.settings, (6, 67, self.model.head.in_features)
        return [
            samples.qkv(shape, settings.rank, dropout=settings.lora_dropout),
            samples.projection(shape, settings.rank, settings.adapter_width, dropout=settings.lora_dropout),
            samples.copula(67, 2 * len(settings.continuous), 2 * len(settings.binary)),
        ]
