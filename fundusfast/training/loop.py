"""The training loop."""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fundusfast.data.loader import Loader
from fundusfast.errors import TrainingError
from fundusfast.evaluation.metrics import Metrics, score
from fundusfast.evaluation.predictions import predict
from fundusfast.progress import track
from fundusfast.training.method import Method, Stage
from fundusfast.training.weights import MovingAverage, changing_state

logger = logging.getLogger("fundusfast")


@dataclass
class Trainer:
    method: Method
    loader: Loader
    dtype: torch.dtype
    ema: float
    history: list[dict[str, Any]] = field(default_factory=list)

    def fit(self) -> None:
        """Runs each stage, and leaves the model as it was after the stage's best epoch."""
        for stage in self.method.stages(self.validate):
            self._run(stage)

    def validate(self) -> np.ndarray:
        method = self.method
        return predict(method.model, method.manifest.split("val"), self.loader, method.images_per_step, self.dtype)

    def _run(self, stage: Stage) -> None:
        method = self.method
        scaler = torch.amp.GradScaler(self.loader.device.type, enabled=self.dtype == torch.float16)
        average = MovingAverage(method.model, self.ema)
        best_quality, best_epoch, best_state = -math.inf, 0, {}
        for epoch in range(stage.epochs):
            start, title = time.perf_counter(), f"{stage.name} {epoch + 1}/{stage.epochs}"
            loss = self._epoch(stage, epoch, scaler, average, title)
            with average.applied():
                metrics = score(method.manifest.split("val"), self.validate(), len(method.config.continuous))
                if (quality := method.quality(metrics)) > best_quality:
                    best_quality, best_epoch = quality, epoch
                    best_state = {name: t.to("cpu", copy=True) for name, t in changing_state(method.model).items()}
            seconds = time.perf_counter() - start
            record = {"stage": stage.name, "epoch": epoch + 1, "loss": loss, "seconds": seconds, "val": metrics}
            self.history.append(record)
            logger.info("%s  loss %.4f  val %s  %.0f s", title, loss, _summary(metrics), seconds)
            if stage.patience is not None and epoch - best_epoch >= stage.patience:
                break
        method.model.load_state_dict(best_state, strict=False)
        logger.info("%s: kept epoch %d", stage.name, best_epoch + 1)

    def _epoch(
        self, stage: Stage, epoch: int, scaler: torch.amp.GradScaler, average: MovingAverage, title: str
    ) -> float:
        device, optimizer = self.loader.device, stage.optimizer
        batches = self.method.batches(len(self.history))
        loaded = track(self.loader([batch.streams for batch in batches], self.method.mixup), title, len(batches))
        self.method.model.train()
        total = torch.zeros((), device=device)  # read once an epoch, so that a GPU never waits for the log
        for step, (images, batch) in enumerate(zip(loaded, batches, strict=True)):
            for group in optimizer.param_groups:
                group["lr"] = stage.lr(epoch + step / len(batches))
            labels = [torch.from_numpy(part).to(device, non_blocking=True) for part in batch.labels]
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                loss = stage.loss(images, labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            average.update()
            total += loss.detach()
        if not total.isfinite():
            raise TrainingError(f"the loss is not finite in {title}; try a lower learning rate, or fp32 precision")
        return total.item() / len(batches)


def _summary(metrics: Metrics) -> str:
    shown = [(name, key, label.get(key)) for name, label in metrics.items() for key in ("mae", "auc", "ap")]
    return "  ".join(f"{name} {key.upper()} {value:.3f}" for name, key, value in shown if value is not None)
