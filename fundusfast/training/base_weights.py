"""The frozen weights that an OU-CoViT run names, and does not store."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from fundusfast.errors import InputError, require
from fundusfast.models import OUCoViT
from fundusfast.training.config import RunConfig
from fundusfast.training.weights import changing_state

PATH_FILE = "base-path.txt"  # apart from config.json, which gets passed on: a path can name a person


def stored_state(model: Any) -> dict[str, Tensor]:
    """What was trained, and the position embedding, whose resizing may round otherwise on another machine."""
    return changing_state(model) | {k: v for k, v in model.state_dict().items() if k == "backbone.pos_embed"}


def digest(model: Any, stored: Mapping[str, Tensor]) -> str:
    """Of the tensors that are not `stored`, in the order of their names. The file's format plays no part."""
    hashed = hashlib.sha256()
    for name, tensor in sorted(model.state_dict().items()):
        if name not in stored:
            hashed.update(tensor.cpu().contiguous().numpy().data)
    return hashed.hexdigest()


def describe(model: Any) -> tuple[dict[str, Any] | None, Path | None]:
    """`RunConfig.base`, or None if the run must hold all its weights; and their path, if they are on this machine."""
    origin = model.backbone.origin
    if not isinstance(model, OUCoViT) or origin.format is None or origin.source.startswith("local-dir:"):
        return None, None
    path = Path(origin.source).absolute() if origin.format != "timm" and Path(origin.source).exists() else None
    name, sha256 = path.name if path else origin.source, digest(model, stored_state(model))
    return {"name": name, "format": origin.format, "local": path is not None, "sha256": sha256}, path


def arguments(run: Path, config: RunConfig, given: str | Path | None) -> dict[str, Any]:
    """The model's arguments that load its base, from where the run found it or from `given`."""
    if config.base is None:
        require(given is None, f"{run} holds all its weights, so it takes no base")
        return {"backbone": config.backbone, "pretrained": False}
    source = str(given or config.base["name"])
    if given is None and config.base["local"]:
        source = (run / PATH_FILE).read_text(encoding="utf-8").strip("\r\n") if (run / PATH_FILE).exists() else ""
        if not (source and Path(source).exists()):
            raise InputError(f"its base weights are not at {source or 'a known path'}")
    if Path(source).is_file():
        return {"backbone": config.backbone, "weights": source}
    # Another architecture could have the same tensors, and yet compute something else.
    same_kind = config.base["format"] == "transformers" or source == config.base["name"]
    require(same_kind, f"{source} is not a file of weights")
    return {"backbone": source}
