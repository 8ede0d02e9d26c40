"""Run folders: claiming one, writing the model into it, and loading it again."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from fundusfast.data.manifest import Manifest
from fundusfast.data.table import read_table, write_table
from fundusfast.errors import InputError, require
from fundusfast.models import CdCL, OUCoViT
from fundusfast.training.config import RunConfig, read_config

MODELS: dict[str, Any] = {"cdcl": CdCL, "oucovit": OUCoViT}
_DIGESTS = ("digest", "pixels")  # format 1 has only the first


def require_unused(run: Path) -> None:
    unused = not run.exists() or (run.is_dir() and not any(run.iterdir()))
    require(unused, f"{run} already exists, and a run never overwrites anything; choose another folder")


@contextmanager
def claim(run: Path, manifest: Manifest) -> Iterator[None]:
    """Writes `splits.csv`, which reserves the folder. If no model gets saved, the folder is free again."""
    require_unused(run)
    run.mkdir(parents=True, exist_ok=True)
    write_table(run / "splits.csv", {name: manifest.rows[name] for name in ("image", "patient", "split", *_DIGESTS)})
    try:
        yield
    finally:
        if not (run / "model.safetensors").exists():
            (run / "splits.csv").unlink(missing_ok=True)


def digests_seen(run: Path) -> set[str]:
    """Digests of the images that the run trained or validated on."""
    table = read_table(run / "splits.csv", ["split", "digest"]).cells
    require({"split", "digest"} <= set(table.columns), f"{run / 'splits.csv'} lacks its split or digest column")
    return set(table[table["split"] != "test"].filter(_DIGESTS).to_numpy().ravel())


def write_json(path: Path, content: Any) -> None:
    with path.open("x", encoding="utf-8") as file:
        file.write(json.dumps(content, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def save(run: Path, model: nn.Module, config: RunConfig) -> None:
    weights = {name: tensor.detach().cpu().contiguous() for name, tensor in model.state_dict().items()}
    save_file(weights, run / "model.safetensors")
    write_json(run / "config.json", config.as_json())  # last, so that its presence means the weights are whole


def load(run_folder: str | Path, device: torch.device | str = "cpu") -> Any:
    """The trained `CdCL` or `OUCoViT`, in eval mode, with its `RunConfig` as `.config`. Needs no network."""
    run = Path(run_folder)
    config = read_config(run)
    require(config.method in MODELS, f"{run / 'config.json'} names an unknown method, {config.method!r}")
    path = run / "model.safetensors"
    try:
        model = MODELS[config.method](config.backbone, pretrained=False, **config.model)
        model.load_state_dict(load_file(path))
    except (OSError, SafetensorError, RuntimeError, TypeError) as error:
        raise InputError(f"cannot load {path} as its config.json describes it: {error}") from None
    model.config = config
    return model.to(device).eval()
