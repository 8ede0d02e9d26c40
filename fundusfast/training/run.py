"""A whole run: from settings to a run folder."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch

from fundusfast.data.loader import Loader, choose_loader
from fundusfast.data.table import write_table
from fundusfast.diagnostics import memory
from fundusfast.diagnostics.accuracy import require_sound
from fundusfast.diagnostics.machine import choose_dtype, describe, name_of
from fundusfast.errors import TrainingError, require
from fundusfast.evaluation.bootstrap import full_metrics
from fundusfast.evaluation.columns import naming_columns, point_columns
from fundusfast.evaluation.metrics import Scored
from fundusfast.evaluation.predictions import fusion_weights
from fundusfast.ops import use_backend
from fundusfast.training import base_weights, run_folder, tensorboard
from fundusfast.training.baselines import BASELINES
from fundusfast.training.budget import fit_in_memory
from fundusfast.training.cdcl import CdCLMethod
from fundusfast.training.checkpoint import Checkpoints, FirstStage, identity_of, last_epoch, require_open
from fundusfast.training.files import atomic, write_bytes, write_json
from fundusfast.training.loop import Trainer
from fundusfast.training.method import Method
from fundusfast.training.oucovit import OUCoViTMethod
from fundusfast.training.run_folder import Finished
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings, Settings
from fundusfast.training.team import Team, join_team

logger = logging.getLogger("fundusfast")


def train(settings: CdCLSettings | OUCoViTSettings) -> dict[str, Any]:
    """Trains, writes the run folder `settings.out`, and returns what it wrote to `metrics.json`."""
    return execute(settings).metrics


def execute(settings: CdCLSettings | OUCoViTSettings, shared: Path | None = None) -> Finished:
    """Runs that name one folder as `shared` train their first stage once."""
    out, team = Path(settings.out), join_team(settings.device)
    dtype = choose_dtype(settings.precision, team.device)
    _require_possible(settings, team)
    torch.manual_seed(settings.seed)
    peak = memory.peak_resident()
    with team.first_on_each_machine():
        method = _method(settings)
    if settings.max_memory is not None and team.device.type == "cpu":
        memory.require_loaded_within(settings.max_memory, peak)
    checkpoints = Checkpoints(out, identity_of(method, settings))
    alike = all(identity == checkpoints.identity for identity in team.gather(checkpoints.identity))
    require(alike, "the processes differ in their settings, data or pretrained weights")

    with checkpoints.held(settings.resume) if team.rank == 0 else nullcontext():
        if team.from_first(checkpoints.metrics is not None):
            logger.info("%s is finished already", out)
        else:
            with _advice_on_memory(settings), ExitStack() as logs:
                trainer = _trainer(method, settings, team, dtype)
                _attach(trainer, checkpoints, shared)
                if settings.tensorboard and team.rank == 0:
                    trainer.listeners.append(logs.enter_context(tensorboard.writer(out, trainer.progress.history)))
                with use_backend(settings.backend):
                    _finish(trainer, settings, checkpoints.identity)
    metrics, config, outputs = team.from_first(run_folder.read_results(out) if team.rank == 0 else None)
    finished = Finished.of(metrics, config, outputs, method.manifest)
    # After the run is safe. A later call writes one that is missing, or that is now to show patients.
    if team.rank == 0 and settings.report and (settings.report_cases or not (out / "report.html").exists()):
        from fundusfast.training.reports import run_report

        report = run_report(finished, settings.report_cases)
        write_bytes(out / "report.html", report, private=settings.report_cases > 0)
    return finished


def _method(settings: CdCLSettings | OUCoViTSettings) -> Method:
    if isinstance(settings, OUCoViTSettings):
        return OUCoViTMethod(settings)
    known = settings.baseline is None or settings.baseline in BASELINES
    require(known, f"baseline must be one of {', '.join(BASELINES)}, not {settings.baseline!r}")
    return CdCLMethod(settings) if settings.baseline is None else BASELINES[settings.baseline](settings)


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
    if settings.max_memory is not None:
        with use_backend(settings.backend):
            fit_in_memory(method, team, dtype, settings.max_memory)
    return Trainer(method, loader, team, dtype, settings.ema, settings.cuda_graph, method.settings.micro_batch)


def _attach(trainer: Trainer, checkpoints: Checkpoints, shared: Path | None) -> None:
    """Has the first process save each epoch, and puts all where this run, or else the shared stage, had got to."""
    state = checkpoints.state
    if trainer.team.rank == 0:
        run_folder.write_splits(checkpoints.run, trainer.method.manifest)
        trainer.listeners.append(checkpoints.save)
        if shared is not None:
            first_stage = FirstStage(shared, checkpoints.identity)
            state = state or first_stage.state()
            trainer.listeners.append(first_stage.save)
    if (state := trainer.team.from_first(state)) is not None:
        trainer.resume(state)
        logger.info("Going on after %s", last_epoch(state))


def _finish(trainer: Trainer, settings: Settings, identity: dict[str, Any]) -> None:
    """Final predictions are in float32, as those of `evaluate` and `predict` are."""
    method, out = trainer.method, Path(settings.out)
    trainer.fit()
    if (val_outputs := trainer.progress.val_outputs) is None:
        trainer.progress.val_outputs = val_outputs = torch.from_numpy(trainer.predict("val"))
        method.config = replace(method.config, joint=method.fit_joint(val_outputs.numpy()))
    if settings.refit:  # the copula and the val metrics stay those of the model that had not seen val
        trainer.refit()
    outputs = {"val": val_outputs.numpy()}
    if method.manifest.split("test"):
        with fusion_weights(method.model) as weights:
            outputs["test"] = trainer.predict("test")
        if weights := [weight for part in trainer.team.gather(weights) for weight in part]:
            outputs["fusion"] = np.array(weights, np.float32)
    if trainer.team.rank:
        return
    thresholds = Scored(method.manifest.split("val"), outputs["val"]).best_thresholds()
    base, base_path = base_weights.describe(method.model)
    config = replace(method.config, thresholds=thresholds, base=base, settings=method.settings.record())
    if base_path:
        write_bytes(out / base_weights.PATH_FILE, f"{base_path}\n".encode())
    write_bytes(out / "outputs.safetensors", safetensors.numpy.save(outputs))
    run_folder.save(out, method.model, config)
    metrics: dict[str, Any] = {"mean": {}}
    for split, scored in Finished.of(metrics, config, outputs, method.manifest).scored.items():
        metrics[split], metrics["mean"][split] = full_metrics(scored, config.joint)
    metrics |= {"history": trainer.progress.history, "machine": describe(trainer.team.device), "identity": identity}
    if "test" in outputs:
        with atomic(out / "predictions.csv") as path:
            columns = point_columns(outputs["test"], config.labels, len(config.continuous))
            write_table(path, naming_columns(method.manifest.split("test")) | columns)
    write_json(out / "metrics.json", metrics)  # last, so that its presence means the run is finished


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
