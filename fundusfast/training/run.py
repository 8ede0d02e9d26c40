"""A whole run: from settings to a run folder."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fundusfast.data.loader import Loader, choose_loader
from fundusfast.diagnostics.accuracy import require_sound
from fundusfast.diagnostics.machine import choose_device, choose_dtype, describe, name_of
from fundusfast.evaluation.metrics import score
from fundusfast.evaluation.predictions import point_columns, predict, write_predictions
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
    dtype = choose_dtype(settings.precision, device)
    choose_loader(settings.loader, device)  # refuses now what it would refuse once the images are read
    torch.manual_seed(settings.seed)
    method = CdCLMethod(settings) if isinstance(settings, CdCLSettings) else OUCoViTMethod(settings)
    if device.type == "cuda" and settings.backend != "reference":
        require_sound(method.samples(), device, dtype)

    machine, loader = describe(device), _loader(method, settings.loader, device)
    sizes = ", ".join(f"{len(method.manifest.split(name))} {name}" for name in ("train", "val", "test"))
    logger.info("%s images; %s, %s, %s loader", sizes, machine["device"], name_of(dtype), loader.name)
    method.model.to(device)
    trainer = Trainer(method, loader, dtype, settings.ema, settings.cuda_graph)
    with run_folder.claim(out, method.manifest), use_backend(settings.backend):
        trainer.fit()
        outputs = _predict(method, loader, "val")
        config = replace(method.config, joint=method.fit_joint(outputs), settings=settings.record())
        if settings.refit:  # the copula and the val metrics stay those of the model that had not seen val
            trainer.refit()
        run_folder.save(out, method.model, config)
        continuous = len(config.continuous)
        metrics: dict[str, Any] = {"val": score(method.manifest.split("val"), outputs, continuous, config.joint)}
        if test := method.manifest.split("test"):
            outputs = _predict(method, loader, "test")
            metrics["test"] = score(test, outputs, continuous, config.joint)
            write_predictions(out / "predictions.csv", test, point_columns(outputs, config.labels, continuous))
        metrics |= {"history": trainer.history, "machine": machine}
        run_folder.write_json(out / "metrics.json", metrics)
    return metrics


def _loader(method: Method, name: str, device: torch.device) -> Loader:
    cache = method.cohort.cache
    cached = cache is not None and cache.whole
    if cache is not None and cached:
        logger.info("Decoded images are cached in %s", cache.folder)
    loader = Loader(method.config.preprocessing, device, choose_loader(name, device, cached), cache)
    if loader.name == "dali" and device.type == "cuda":
        difference = loader.require_agreement(next(iter(method.batches(0))).streams, method.mixup)
        logger.info("DALI's first batch is within %.2f grey levels of the PyTorch loader's", difference)
    return loader


def _predict(method: Method, loader: Loader, split: str) -> np.ndarray:
    """In float32, as `evaluate` and `predict` do."""
    return predict(method.model, method.manifest.split(split), loader, method.images_per_step)
