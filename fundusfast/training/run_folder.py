"""Run folders: writing into one, and loading its model again."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
from torch import nn

from fundusfast.data.manifest import Manifest
from fundusfast.data.table import read_table, write_table
from fundusfast.errors import InputError, require
from fundusfast.evaluation.metrics import Scored
from fundusfast.models import BothEyesCNN, CdCL, OUCoViT
from fundusfast.models.checkpoints import Uninitialised, load_strictly, read_state
from fundusfast.training import base_weights
from fundusfast.training.config import CHECKPOINT, RunConfig, read_config
from fundusfast.training.files import atomic, partial_name, write_bytes, write_json

MODELS: dict[str, Any] = {"cdcl": CdCL, "oucovit": OUCoViT, "both-eyes-cnn": BothEyesCNN}
LOCK = ".lock"
_DIGESTS = ("digest", "pixels")  # format 1 has only the first


def holds_a_run(run: Path) -> bool:
    """Finished or not."""
    return any((run / name).is_file() for name in (CHECKPOINT, "metrics.json"))


def require_unused(run: Path) -> None:
    """A run that was killed before its first write was whole has left nothing that counts."""
    unused = not run.exists() or (run.is_dir() and {*run.iterdir()} <= {run / LOCK, partial_name(run / CHECKPOINT)})
    require(unused, f"{run} already exists, and a run never overwrites anything; choose another folder")


def write_splits(run: Path, manifest: Manifest) -> None:
    with atomic(run / "splits.csv") as path:
        write_table(path, {name: manifest.rows[name] for name in ("image", "patient", "split", *_DIGESTS)})


def digests_seen(run: Path, splits: Collection[str] = ("train", "val")) -> set[str]:
    """Digests of the images that the run had in these splits."""
    table = read_table(run / "splits.csv", ["split", "digest"]).cells
    require({"split", "digest"} <= set(table.columns), f"{run / 'splits.csv'} lacks its split or digest column")
    return set(table[table["split"].isin(splits)].filter(_DIGESTS).to_numpy().ravel())


def save(run: Path, model: nn.Module, config: RunConfig) -> None:
    """With `config.base`, the frozen weights are left out."""
    state = model.state_dict() if config.base is None else base_weights.stored_state(model)
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in state.items()}
    write_bytes(run / "model.safetensors", safetensors.torch.save(weights))
    write_json(run / "config.json", config.as_json())  # last, so that its presence means the weights are whole


@dataclass(frozen=True)
class Finished:
    metrics: dict[str, Any]  # as in `metrics.json`
    config: RunConfig
    scored: dict[str, Scored]  # val, and then test if there is one
    fusion: np.ndarray | None  # the weights of CdCL's local branch, on test

    @classmethod
    def of(cls, metrics: dict[str, Any], config: RunConfig, outputs: dict[str, np.ndarray], manifest: Manifest) -> Self:
        splits: list[str] = [name for name in ("val", "test") if name in outputs]
        scored = {name: Scored(manifest.split(name), outputs[name], config.thresholds) for name in splits}
        return cls(metrics, config, scored, outputs.get("fusion"))


def read_results(run: Path) -> tuple[dict[str, Any], RunConfig, dict[str, np.ndarray]]:
    """A finished run's metrics, its configuration, and its outputs."""
    try:
        outputs = safetensors.numpy.load((run / "outputs.safetensors").read_bytes())
    except safetensors.SafetensorError as error:
        raise InputError(f"{run / 'outputs.safetensors'} is damaged: {error}") from None
    return json.loads((run / "metrics.json").read_text(encoding="utf-8")), read_config(run), outputs


def load(run_folder: str | Path, device: torch.device | str = "cpu", base: str | Path | None = None) -> Any:
    """The trained `CdCL` or `OUCoViT`, in eval mode, with its `RunConfig` as `.config`.

    A run that holds only what was trained takes its frozen weights from where it found them, or from `base`: a file,
    a folder or a name. Any other weights are refused.
    """
    run = Path(run_folder)
    config, path = read_config(run), run / "model.safetensors"
    require(config.method in MODELS, f"{run / 'config.json'} names an unknown method, {config.method!r}")
    stored = read_state(path)
    try:
        with Uninitialised():
            model = MODELS[config.method](**base_weights.arguments(run, config, base), **config.model)
    except (InputError, RuntimeError, TypeError, KeyError) as error:
        advice = "\nGive a copy of its base weights with `--base`, or use a self-contained export of the run"
        raise InputError(f"cannot load {run}: {error}{advice if config.base else ''}") from None
    absent = model.state_dict().keys() - base_weights.stored_state(model).keys() if config.base else ()
    load_strictly(model, stored, path, absent)
    if config.base and (found := base_weights.digest(model, stored)) != config.base.get("sha256"):
        raise InputError(
            f"{run} was trained on {config.base['name']}, with hash {config.base.get('sha256')!s:.12}. "
            f"{model.backbone.origin.source} has other weights, with hash {found:.12}"
        )
    model.config = config
    return model.to(device).eval()
