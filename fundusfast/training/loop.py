"""The training loop."""

import itertools
import logging
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from fundusfast.data.loader import Loader
from fundusfast.errors import TrainingError
from fundusfast.evaluation.metrics import Metrics, score
from fundusfast.evaluation.predictions import predict
from fundusfast.progress import track
from fundusfast.training.method import Method, Stage
from fundusfast.training.step import Step
from fundusfast.training.weights import MovingAverage, changing_state

logger = logging.getLogger("fundusfast")


@dataclass
class Trainer:
    method: Method
    loader: Loader
    dtype: torch.dtype
    ema: float
    cuda_graph: bool = False
    history: list[dict[str, Any]] = field(default_factory=list)
    kept: list[tuple[Stage, int]] = field(default_factory=list)  # each stage, and the epochs up to its best

    def fit(self) -> None:
        """Runs each stage, and leaves the model as it was after the stage's best epoch."""
        self.start = _snapshot(self.method.model)
        for stage in self.method.stages(self.validate):
            self._run(stage)

    def refit(self) -> None:
        """Starts again, and trains on the train and val splits together for the epochs that `fit` kept."""
        method, whole = self.method, self.method.manifest
        method.model.load_state_dict(self.start, strict=False)
        method.manifest = whole.with_column("split", whole.rows["split"].replace("val", "train"))
        for stage, epochs in self.kept:
            stage.optimizer.state.clear()
            average = MovingAverage(method.model, self.ema)
            for record, title in self._epochs(replace(stage, name=f"refit {stage.name}", epochs=epochs), average):
                logger.info("%s  loss %.4f  %.0f s", title, record["loss"], record["seconds"])
            with average.applied():
                state = _snapshot(method.model)
            method.model.load_state_dict(state, strict=False)
        method.manifest = whole

    def validate(self) -> np.ndarray:
        method = self.method
        return predict(method.model, method.manifest.split("val"), self.loader, method.images_per_step, self.dtype)

    def _run(self, stage: Stage) -> None:
        method, average = self.method, MovingAverage(self.method.model, self.ema)
        best_quality, best_epoch, best_state = -math.inf, 1, {}
        for record, title in self._epochs(stage, average):
            start, epoch = time.perf_counter(), record["epoch"]
            with average.applied():
                metrics = score(method.manifest.split("val"), self.validate(), len(method.config.continuous))
                if (quality := method.quality(metrics)) > best_quality:
                    best_quality, best_epoch, best_state = quality, epoch, _snapshot(method.model)
            record |= {"seconds": record["seconds"] + time.perf_counter() - start, "val": metrics}
            logger.info("%s  loss %.4f  val %s  %.0f s", title, record["loss"], _summary(metrics), record["seconds"])
            if stage.patience is not None and epoch - best_epoch >= stage.patience:
                break
        method.model.load_state_dict(best_state, strict=False)
        self.kept.append((stage, best_epoch))
        logger.info("%s: kept epoch %d", stage.name, best_epoch)

    def _epochs(self, stage: Stage, average: MovingAverage) -> Iterator[tuple[dict[str, Any], str]]:
        """Trains an epoch each time that it is asked, and gives its record in `history` and its title."""
        device = self.loader.device
        step = Step(stage, device, self.dtype, self.cuda_graph)
        for epoch in range(stage.epochs):
            start, title = time.perf_counter(), f"{stage.name} {epoch + 1}/{stage.epochs}"
            batches = self.method.batches(len(self.history))
            loading, labelled = itertools.tee(batches)
            loaded = track(self.loader((batch.streams for batch in loading), self.method.mixup), title, len(batches))
            self.method.model.train()
            total = torch.zeros((), device=device)  # read once an epoch, so that a GPU never waits for the log
            for done, (images, batch) in enumerate(zip(loaded, labelled, strict=True)):
                labels = [torch.from_numpy(part).to(device, non_blocking=True) for part in batch.labels]
                total += step(images, labels, stage.lr(epoch + done / len(batches)))
                average.update()
            if not total.isfinite():
                raise TrainingError(f"the loss is not finite in {title}; try a lower learning rate, or fp32 precision")
            loss, seconds = total.item() / len(batches), time.perf_counter() - start
            self.history.append({"stage": stage.name, "epoch": epoch + 1, "loss": loss, "seconds": seconds})
            yield self.history[-1], title


def _snapshot(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in changing_state(model).items()}


def _summary(metrics: Metrics) -> str:
    shown = [(name, key, label.get(key)) for name, label in metrics.items() for key in ("mae", "auc", "ap")]
    return "  ".join(f"{name} {key.upper()} {value:.3f}" for name, key, value in shown if value is not None)
