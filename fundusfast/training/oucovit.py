"""Training OU-CoViT: warm up under MSE + BCE, estimate σ and Γ, then train under the copula loss."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.copula import CopulaFit, fit_copula
from fundusfast.copula.fit import MIN_PATIENTS
from fundusfast.data.batches import Epoch
from fundusfast.data.manifest import EYES, Manifest
from fundusfast.data.patients import pair_eyes, paired
from fundusfast.diagnostics import samples
from fundusfast.errors import InputError, require
from fundusfast.evaluation.metrics import Metrics
from fundusfast.models import BothEyes, load_peft
from fundusfast.nn import CopulaLoss
from fundusfast.training.config import RunConfig
from fundusfast.training.method import Method, Stage, bce, measured_count, measured_sum
from fundusfast.training.run_folder import MODELS, holds_a_run
from fundusfast.training.settings import OUCoViTSettings

logger = logging.getLogger("fundusfast")
MAX_COLUMNS_WITH_ERRORS = 16  # standard errors take a backward pass for each entry of Γ


class OUCoViTMethod(Method):
    settings: OUCoViTSettings
    model: BothEyes
    streams = optimizer_states = 2

    def __init__(self, settings: OUCoViTSettings) -> None:
        self.settings = settings
        continuous, binary = list(settings.continuous), list(settings.binary)
        self.read_tables(settings, continuous, binary, needs=("patient", "eye"))

        options: dict[str, Any] = {"num_continuous": len(continuous), "num_binary": len(binary)}
        if not settings.cnn:
            names = ("rank", "alpha", "targets", "lora_dropout", "adapter_width", "image_size")
            options |= {name: getattr(settings, name) for name in names}
            options["adapter"] = None if settings.adapter == "none" else settings.adapter
        kind = "both-eyes-cnn" if settings.cnn else "oucovit"
        start = {"pretrained": settings.pretrained, "weights": settings.weights, "memory": settings.memory}
        self.model = model = MODELS[kind](settings.backbone, **start, **options)
        if settings.peft is not None:
            load_peft(model, settings.peft)
        if not settings.cnn and not (settings.resume and holds_a_run(Path(settings.out))):
            _require_whole_patches(model.backbone.patch_embed)
        origin = model.backbone.origin
        options |= {"backbone_options": origin.options} if origin.options else {}
        preprocessing = self.read_images(settings, self.model.backbone)
        values = self.manifest.split("train").labels[continuous]
        self.model.set_label_scale(values.mean().tolist(), values.std().tolist())
        scale = {name: {"mean": float(values[name].mean()), "std": float(values[name].std())} for name in continuous}
        self.config = RunConfig(kind, origin.architecture, options, preprocessing, continuous, binary, scale)

    def accept_data(self) -> None:
        super().accept_data()
        if self.settings.copula != "none":
            self._require_fit_possible(self.manifest.split("val"))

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
            y_continuous, _ = paired(val.labels.to_numpy(), pair_eyes(val), len(self.settings.continuous))
            complete = (~np.isnan(y_continuous)).all(1) & (pair_eyes(val) >= 0).all(1)
            enough = int(complete.sum()) >= MIN_PATIENTS
            require(enough, f"{val.source} needs {MIN_PATIENTS} complete val patients {advice}")

    def batches(self, epoch: int) -> Epoch:
        return self.sampler.pairs(self.manifest.split("train"), epoch)

    def stages(self, validate: Callable[[], np.ndarray]) -> Iterator[Stage]:
        settings = self.settings
        empirical = (lambda labels: [*map(measured_count, labels)]), self._empirical_loss
        yield self._stage("warm-up", settings.warmup_epochs, settings.lr, *empirical)
        lr = settings.final_lr or settings.lr
        if settings.copula == "none":
            yield self._stage("no copula", settings.epochs, lr, *empirical)
            return
        if self.config.sigma is None:  # a resumed run may have them
            fit = self._fit(validate(), settings.copula, "Copula of the loss", with_errors=False)
            self.config = replace(self.config, sigma=fit.sigma.tolist(), gamma=fit.gamma.tolist())
        sigma, gamma = (torch.tensor(values, dtype=torch.float64) for values in (self.config.sigma, self.config.gamma))
        copula = CopulaLoss(sigma, gamma, reduction="sum").to(self.model.label_std.device)

        def loss(images: list[Tensor], labels: list[Tensor], patients: Tensor) -> Tensor:
            return copula(*self.model(*images), *labels) / patients[0]

        yield self._stage("copula", settings.epochs, lr, lambda labels: [len(labels[0])], loss)

    def fit_joint(self, outputs: np.ndarray) -> dict[str, Any] | None:
        """Always by likelihood, and afresh: the last stage has changed the residuals."""
        with_errors = len(self.config.copula_columns) <= MAX_COLUMNS_WITH_ERRORS
        try:
            fit = self._fit(outputs, "likelihood", "Copula of the final model", with_errors)
        except InputError as error:
            logger.info("Predictions will have no intervals, as the val split cannot fit a copula: %s", error)
            return None
        return {name: None if values is None else values.tolist() for name, values in vars(fit).items()}

    def _fit(
        self, outputs: np.ndarray, method: Literal["likelihood", "paper"], title: str, with_errors: bool
    ) -> CopulaFit:
        val, config = self.manifest.split("val"), self.config
        pairs, continuous = pair_eyes(val), len(config.continuous)
        mean, logit = paired(outputs, pairs, continuous)
        labels = paired(val.labels.to_numpy(), pairs, continuous)
        fit = fit_copula(mean, logit, labels[0], labels[1], method, standard_errors=with_errors)
        sigma, gamma = ", ".join(f"{s:.3g}" for s in fit.sigma.tolist()), fit.gamma.numpy().round(2)
        logger.info("%s, over %s: sigma %s, gamma\n%s", title, ", ".join(config.copula_columns), sigma, gamma)
        return fit

    def _stage(self, name: str, epochs: int, lr: float, counts: Callable[..., Any], loss: Callable[..., Any]) -> Stage:
        optimizer = torch.optim.Adam([p for p in self.model.parameters() if p.requires_grad], lr, fused=True)
        drop, patience = self.settings.lr_drop, self.settings.patience
        return Stage(name, epochs, optimizer, lambda done: lr if done < drop else lr / 10, counts, loss, patience)

    def _empirical_loss(self, images: list[Tensor], labels: list[Tensor], counts: Tensor) -> Tensor:
        mean, logit = self.model(*images)
        std = self.model.label_std.repeat(2)
        return measured_sum(F.mse_loss, mean / std, labels[0] / std) / counts[0] + bce(logit, labels[1]) / counts[1]

    def quality(self, metrics: Metrics) -> float:
        """Minus the sum of each label's standardised MSE or cross entropy."""
        squared = [(metrics[name]["mse"] or 0.0) / scale["std"] ** 2 for name, scale in self.config.label_scale.items()]
        return -sum(squared) - sum(metrics[name]["ce"] or 0.0 for name in self.config.binary)

    def samples(self) -> list[samples.Sample]:
        settings, shape = self.settings, (24, 35, self.model.head.in_features)
        copula = samples.copula(67, 2 * len(settings.continuous), 2 * len(settings.binary))
        if settings.cnn:
            return [copula, *samples.cnn_samples()]
        heads, width = cast(Any, self.model).blocks[0].attn.num_heads, settings.adapter_width
        targets = ["proj" if name == "o" else name for name in settings.targets]
        return [
            samples.block(
                shape, settings.rank, width, targets, settings.lora_dropout, heads, depth=2, first_token=True
            ),
            samples.qkv(shape, settings.rank, dropout=settings.lora_dropout),
            samples.projection(shape, settings.rank, settings.adapter_width, dropout=settings.lora_dropout),
            copula,
        ]


def _require_whole_patches(embedding: Any) -> None:
    for side, patch in zip(embedding.img_size, embedding.patch_size, strict=True):
        require(
            side % patch == 0,
            f"the backbone's patches of {patch} pixels would leave out the last {side % patch} of {side}; "
            f"give an `--image-size` that {patch} divides, such as {side + -side % patch}",
        )
