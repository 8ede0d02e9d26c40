"""A whole run: from settings to a run folder."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from fundusfast.data.loader import Loader, choose_loader
from fundusfast.diagnostics.accuracy import require_sound
from fundusfast.diagnostics.machine import choose_device, choose_dtype, describe, name_of
from fundusfast.evaluation.metrics import score
from fundusfast.evaluation.predictions import predict, write_predictions
from fundusfast.ops import use_backend
from fundusfast.training import run_folder
from fundusfast.training.cdcl import CdCLMethod
from fundusfast.training.loop import Trainer
from fundusfast.training.method import Method
from fundusfast.training.oucovit import OUCoViTMethod
from fundusfast.training.settings import CdCLSettings, OUCoViTSettings

logger = logging.getLogger("fundusfast")


def train(settings: CdCLSettings | OUCoViTSettings) -> dict[str, Any]:
    """Trains, writes the run folder `settings.out`, and returns what it wrote to `metrics.json`."""
    out = Path(settings.out)
    run_folder.require_unused(out)
    device = choose_device(settings.device)
    dtype, loader_name = choose_dtype(settings.precision, device), choose_loader(settings.loader, device)
    torch.manual_seed(settings.seed)
    method = CdCLMethod(settings) if isinstance(settings, CdCLSettings) else OUCoViTMethod(settings)
    if device.type == "cuda" and settings.backend != "reference":
        require_sound(method.samples(), device, dtype)

    machine = describe(device)
    sizes = ", ".join(f"{len(method.manifest.split(name))} {name}" for name in ("train", "val", "test"))
    logger.info("%s images; %s, %s, %s loader", sizes, machine["device"], name_of(dtype), loader_name)
    method.model.to(device)
    trainer = Trainer(method, Loader(method.config.preprocessing, device, loader_name), dtype, settings.ema)
    with run_folder.claim(out, method.manifest), use_backend(settings.backend):
        trainer.fit()
        # Paths stay out of the record: they can name a patient or a person, and a model gets passed on.
        record = {name: value for name, value in asdict(settings).items() if name not in ("manifest", "source", "out")}
        run_folder.save(out, method.model, replace(method.config, settings=record))
        metrics = {**_evaluate(method, trainer.loader, out), "history": trainer.history, "machine": machine}
        run_folder.write_json(out / "metrics.json", metrics)
    return metrics


def _evaluate(method: Method, loader: Loader, out: Path) -> dict[str, Any]:
    """The final figures, in float32 as `evaluate` and `predict` compute them."""
    metrics, continuous = {}, len(method.config.continuous)
    for name in ("val", "test"):
        if part := method.manifest.split(name):
            outputs = predict(method.model, part, loader, method.images_per_step)
            metrics[name] = score(part, outputs, continuous)
            if name == "test":
                write_predictions(out / "predictions.csv", part, outputs, method.config.labels, continuous)
    return metrics
