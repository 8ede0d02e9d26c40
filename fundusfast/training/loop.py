"""The training loop."""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fundusfast.data.batches import Batch, Epoch
from fundusfast.data.loader import Loader
from fundusfast.errors import TrainingError
from fundusfast.evaluation.metrics import Metrics, Scored
from fundusfast.evaluation.predictions import predict
from fundusfast.progress import track
from fundusfast.training.method import Method, Stage
from fundusfast.training.step import Step, Through
from fundusfast.training.team import Team
from fundusfast.training.weights import MovingAverage, changing_state

logger = logging.getLogger("fundusfast")


@dataclass
class Progress:
    history: list[dict[str, Any]] = field(default_factory=list)  # a record of each epoch
    kept: list[int] = field(default_factory=list)  # for each stage that has ended, refits too, the epoch kept
    epoch: int = 0  # those done in the present stage
    best_quality: float = -math.inf
    best_epoch: int = 0
    best_state: dict[str, Tensor] = field(default_factory=dict)
    val_outputs: Tensor | None = None  # of the model that `fit` left, which a refit replaces


class _Part(NamedTuple):
    """What one process takes of a batch in one pass."""

    batch: Batch
    counts: np.ndarray  # of the whole batch
    done: float  # the share of the epoch before that batch
    last: bool


@dataclass
class Trainer:
    """After each epoch it gives its whole state to the `listeners`. From that, `resume` goes on exactly."""

    method: Method
    loader: Loader
    team: Team
    dtype: torch.dtype
    ema: float
    cuda_graph: bool = False
    micro_batch: int | None = None
    listeners: list[Callable[[dict[str, Any]], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.progress, self.stages = Progress(), list[Stage]()
        self.start = _snapshot(self.method.model) if self.method.settings.refit else {}
        self.through = self.team.averaging(Through(self.method.model))
        self.resumed: dict[str, Any] | None = None
        if self.team.rank:  # the same weights, but other dropout masks
            torch.manual_seed(torch.initial_seed() + self.team.rank)

    def resume(self, state: dict[str, Any]) -> None:
        self.progress, self.resumed = Progress(**state["progress"]), state
        self.method.model.load_state_dict(state["model"], strict=False)
        self.method.config = replace(self.method.config, **state["copula"])
        for generators in state["generators"][self.team.rank :][:1]:
            torch.set_rng_state(generators["cpu"])
            if self.team.device.type == "cuda" and "cuda" in generators:
                torch.cuda.set_rng_state(generators["cuda"], self.team.device)

    def fit(self) -> None:
        """Runs each stage, and leaves the model as it was after the stage's best epoch."""
        for stage in self.method.stages(lambda: self.predict("val", self.dtype)):
            self.stages.append(stage)
            if len(self.stages) > len(self.progress.kept):
                self._run(stage, validating=True)

    def refit(self) -> None:
        """Starts again, and trains on the train and val splits together for the epochs that `fit` kept."""
        method, whole, count = self.method, self.method.manifest, len(self.stages)
        if len(self.progress.kept) == count and self.progress.epoch == 0:
            method.model.load_state_dict(self.start, strict=False)
        method.manifest = whole.with_column("split", whole.rows["split"].replace("val", "train"))
        for index in range(len(self.progress.kept) - count, count):
            stage = self.stages[index]
            stage.optimizer.state.clear()
            self._run(replace(stage, name=f"refit {stage.name}", epochs=self.progress.kept[index]), validating=False)
        method.manifest = whole

    def predict(self, split: str, dtype: torch.dtype = torch.float32) -> np.ndarray:
        """Each process takes its share of the images, and all get all the outputs."""
        method, team = self.method, self.team
        images = method.manifest.split(split)
        share = images.where(np.arange(len(images)) * team.size // len(images) == team.rank)
        at_once = method.streams * (self.micro_batch or -(-method.sampler.batch_size // team.size))
        found = [predict(method.model, share, self.loader, at_once, dtype)] if len(share) else []
        return np.concatenate([outputs for part in team.gather(found) for outputs in part])

    def _run(self, stage: Stage, validating: bool) -> None:
        method, progress = self.method, self.progress
        step = Step(stage, self.through, self.team, self.dtype, self.cuda_graph)
        average = MovingAverage(method.model, self.ema)
        if self.resumed is not None:
            step.load_state_dict(self.resumed["step"])
            average.load_state_dict(self.resumed["average"])
            self.resumed = None
        while progress.epoch < min(stage.epochs, progress.best_epoch + (stage.patience or stage.epochs)):
            start, title = time.perf_counter(), f"{stage.name} {progress.epoch + 1}/{stage.epochs}"
            record = {"stage": stage.name, "epoch": progress.epoch + 1, "loss": self._epoch(step, average, title)}
            progress.epoch += 1
            with average.applied():
                self.team.copy_from_first(list(method.model.buffers()))  # each process has its own BatchNorm statistics
                quality = float(progress.epoch)  # without validation, the last epoch is kept
                if validating:
                    outputs = self.predict("val", self.dtype)
                    record["val"] = metrics = Scored(method.manifest.split("val"), outputs).metrics()
                    quality = method.quality(metrics)
                if quality > progress.best_quality:
                    progress.best_quality, progress.best_epoch = quality, progress.epoch
                    progress.best_state = _snapshot(method.model)
            progress.history.append(record | {"seconds": (seconds := time.perf_counter() - start)})
            val = f"val {_summary(metrics)}  " if validating else ""
            logger.info("%s  loss %.4f  %s%.0f s", title, record["loss"], val, seconds)
            state = self._state(step, average)
            for listener in self.listeners:
                listener(state)
        method.model.load_state_dict(progress.best_state, strict=False)
        self.progress = Progress(
            progress.history, [*progress.kept, progress.best_epoch], val_outputs=progress.val_outputs
        )
        if validating:
            logger.info("%s: kept epoch %d", stage.name, progress.best_epoch)

    def _epoch(self, step: Step, average: MovingAverage, title: str) -> float:
        """Returns the mean loss."""
        device, batches = self.team.device, (step.stage.batches or self.method.batches)(len(self.progress.history))
        loading, parts = itertools.tee(self._parts(step.stage, batches, title))
        self.method.model.train()
        total = torch.zeros((), device=device)  # read once an epoch, so that a GPU never waits for the log
        loaded = self.loader((part.batch.streams for part in loading), self.method.mixup)
        for images, part in zip(loaded, parts, strict=True):
            *labels, counts = (
                torch.from_numpy(a).to(device, non_blocking=True) for a in (*part.batch.labels, part.counts)
            )
            total += step(images, labels, counts, step.stage.lr(self.progress.epoch + part.done), part.last)
            if part.last:
                average.update()
        if not math.isfinite(loss := sum(self.team.gather(total.item())) / len(batches)):
            raise TrainingError(f"the loss is not finite in {title}; try a lower learning rate, or fp32 precision")
        return loss

    def _parts(self, stage: Stage, batches: Epoch, title: str) -> Iterator[_Part]:
        for index, batch in enumerate(track(batches, title, len(batches))):
            counts = np.maximum(stage.counts(batch.labels), 1, dtype=np.float32)
            parts = batch.parts(self.team.rank, self.team.size, self.micro_batch)
            yield from (_Part(part, counts, index / len(batches), part is parts[-1]) for part in parts)

    def _state(self, step: Step, average: MovingAverage) -> dict[str, Any]:
        generators = {"cpu": torch.get_rng_state()}
        if self.team.device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state(self.team.device)
        at_best = not self.ema and self.progress.best_epoch == self.progress.epoch  # one copy then serves as both
        return {
            "progress": vars(self.progress),
            "model": self.progress.best_state if at_best else changing_state(self.method.model),
            "step": step.state_dict(),
            "average": average.state_dict(),
            "copula": {name: getattr(self.method.config, name) for name in ("sigma", "gamma", "joint")},
            "generators": self.team.gather(generators),
        }


def _snapshot(model: torch.nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in changing_state(model).items()}


def _summary(metrics: Metrics) -> str:
    shown = [(name, key, label.get(key)) for name, label in metrics.items() for key in ("mae", "auc", "ap")]
    return "  ".join(f"{name} {key.upper()} {value:.3f}" for name, key, value in shown if value is not None)
