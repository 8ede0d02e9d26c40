"""A whole run: from settings to a run folder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fundusfast.data.loader import Loader, choose_loader
from fundusfast.diagnostics.accuracy import require_sound
from fundusfast.diagnostics.machine import choose_dtype, describe, name_of
from fundusfast.errors import TrainingError, require
from fundusfast.evaluation.metrics import score
from fundusfast.evaluation.predictions import point_columns, write_predictions
from fundusfast.ops import use_backend
from fundusfast.training import run_folder, tensorboard
from fundusfast.training.cdcl import CdCLMethod
from fundusfast.training.checkpoint import Checkpoints, identity_of, require_open
from fundusfast.training.loop import Trainer
from fundusfast.training.method import Method
from fundusfast.training.oucovit import OUCoViTMethod
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings, Settings
from fundusfast.training.team import Team, join_team

logger = logging.getLogger("fundusfast")


def train(settings: CdCLSettings | OUCoViTSettings) -> dict[str, Any]:
    """Trains, writes the run folder `settings.out`, and returns what it wrote to `metrics.json`."""
    out, team = Path(settings.out), join_team(settings.device)
    dtype = choose_dtype(settings.precision, team.device)
    _require_possible(settings, team)
    torch.manual_seed(settings.seed)
    with team.first_on_each_machine():
        method = CdCLMethod(settings) if isinstance(settings, CdCLSettings) else OUCoViTMethod(settings)
    checkpoints = Checkpoints(out, identity_of(method, settings))
    alike = all(identity == checkpoints.identity for identity in team.gather(checkpoints.identity))
    require(alike, "the processes differ in their settings, data or pretrained weights")

    with ExitStack() as stack:
        if team.rank == 0:
            stack.enter_context(checkpoints.held(settings.resume))
        state, metrics = team.from_first((checkpoints.state, checkpoints.metrics))
        if metrics is not None:
            logger.info("%s is finished already", out)
            return metrics
        stack.enter_context(_advice_on_memory(settings))
        trainer = _trainer(method, settings, team, dtype)
        if state is not None:
            trainer.resume(state)
            logger.info("Resuming after %s", checkpoints.last)
        if team.rank == 0:
            run_folder.write_splits(out, method.manifest)
            trainer.listeners.append(checkpoints.save)
            if settings.tensorboard:
                trainer.listeners.append(stack.enter_context(tensorboard.writer(out, trainer.progress.history)))
        with use_backend(settings.backend):
            return _finish(trainer, settings, checkpoints.identity)


def _require_possible(settings: Settings, team: Team) -> None:
    """Refuses now what would otherwise be refused once every image is read."""
    if team.rank == 0:
        require_open(Path(settings.out), settings.resume)
    choose_loader(settings.loader, team.device)
    require(settings.batch_size >= team.size, f"batch_size is that of all {team.size} processes, so cannot be less")
    whole = team.size == 1 and (settings.micro_batch or settings.batch_size) >= settings.batch_size
    require(whole or not settings.cuda_graph, "`--cuda-graph` needs one process, and no `--micro-batch`")
    if settings.tensorboard:
        tensorboard.require_installed()


def _trainer(method: Method, settings: Settings, team: Team, dtype: torch.dtype) -> Trainer:
    device, cache = team.device, method.cohort.cache
    if device.type == "cuda" and settings.backend != "reference":
        require_sound(method.samples(), device, dtype)
    cached = cache is not None and cache.whole
    if cache is not None and cached:
        logger.info("Decoded images are cached in %s", cache.folder)
    loader = Loader(method.config.preprocessing, device, choose_loader(settings.loader, device, cached), cache)
    if loader.name == "dali" and device.type == "cuda":
        difference = loader.require_agreement(next(iter(method.batches(0))).streams, method.mixup)
        logger.info("DALI's first batch is within %.2f grey levels of the PyTorch loader's", difference)
    sizes = ", ".join(f"{len(method.manifest.split(name))} {name}" for name in ("train", "val", "test"))
    where = (f"{team.size} processes on " if team.size > 1 else "") + describe(device)["device"]
    logger.info("%s images; %s, %s, %s loader", sizes, where, name_of(dtype), loader.name)
    method.model.to(device)
    return Trainer(method, loader, team, dtype, settings.ema, settings.cuda_graph, settings.micro_batch)


def _finish(trainer: Trainer, settings: Settings, identity: dict[str, Any]) -> dict[str, Any]:
    """Final predictions are in float32, as those of `evaluate` and `predict` are."""
    method, out = trainer.method, Path(settings.out)
    trainer.fit()
    if (val_outputs := trainer.progress.val_outputs) is None:
        trainer.progress.val_outputs = val_outputs = torch.from_numpy(trainer.predict("val"))
        method.config = replace(method.config, joint=method.fit_joint(val_outputs.numpy()))
    if settings.refit:  # the copula and the val metrics stay those of the model that had not seen val
        trainer.refit()
    config, test = replace(method.config, settings=settings.record()), method.manifest.split("test")
    outputs = {"val": val_outputs.numpy()} | ({"test": trainer.predict("test")} if test else {})
    continuous = len(config.continuous)
    metrics: dict[str, Any] = {
        split: score(method.manifest.split(split), found, continuous, config.joint) for split, found in outputs.items()
    }
    metrics |= {"history": trainer.progress.history, "machine": describe(trainer.team.device), "identity": identity}
    if trainer.team.rank == 0:
        run_folder.save(out, method.model, config)
        if test:
            with run_folder.atomic(out / "predictions.csv") as path:
                write_predictions(path, test, point_columns(outputs["test"], config.labels, continuous))
        run_folder.write_json(out / "metrics.json", metrics)  # last, so that its presence means the run is finished
    return metrics


@contextmanager
def _advice_on_memory(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not isinstance(error, torch.OutOfMemoryError | MemoryError) and "allocate memory" not in str(error):
            raise
        at_once = settings.micro_batch or settings.batch_size
        ways = [
            *(["`--memory low`"] if settings.memory != "low" else []),
            *([f"`--micro-batch {at_once // 2}`"] if at_once > 1 else []),
            "a smaller `--image-size` or backbone",
        ]
        raise TrainingError(f"out of memory; try {', or '.join(ways)}") from error
