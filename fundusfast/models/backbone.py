"""Backbones: timm's architectures, with weights from timm, from transformers or from a file."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import timm
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import LayerNorm, resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from fundusfast.errors import InputError, require
from fundusfast.models import transformers_vit
from fundusfast.models.checkpoints import State, load_strictly, read_state, renamed

logger = logging.getLogger("fundusfast")
_IMAGENET = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}


class Origin(NamedTuple):
    """A backbone's `.origin`. `create_backbone(architecture, False, **options)` builds its like with no network."""

    architecture: str
    options: dict[str, Any]
    format: Literal["timm", "transformers", "file"] | None  # of its weights; None if they are random
    source: str  # their name on the hub, or their path


def create_backbone(name: str, pretrained: bool = True, weights: str | Path | None = None, **options: Any) -> nn.Module:
    """A timm model without its classifier. Weights load strictly, so the result is never partly random.

    `name` is timm's, or a transformers ViT's on the hub, or its folder. `weights` is a file to load instead of the
    published weights: a state dict of that model, or an MAE checkpoint. `options` go to timm; with `img_size`, a ViT's
    position embeddings are resized. `pretrained_cfg` gives the `mean` and `std` that the weights expect.
    """
    known = timm.is_model(name.removeprefix("timm/")) or name.startswith(("hf-hub:", "hf_hub:", "local-dir:"))
    require(
        known or not Path(name).is_file(), f"the backbone {name!r} is a file; give it as the weights of a timm name"
    )
    if not known and ("/" in name or Path(name).is_dir()):
        require(weights is None, f"the backbone {name!r} has weights of its own; give a timm name, or no weights")
        return _from_transformers(name, pretrained, options)
    if weights is not None:
        return _from_file(name, Path(weights), options)
    model = _create(name, pretrained, options)
    # timm may change the tag that a bare name stands for.
    tag = "" if "." in name or ":" in name else getattr(model, "pretrained_cfg", {}).get("tag")
    model.origin = Origin(name, {}, "timm" if pretrained else None, f"{name}.{tag}" if tag else name)
    return model


def _create(name: str, pretrained: bool, options: dict[str, Any]) -> Any:
    if "norm_eps" in (options := dict(options)):
        options["norm_layer"] = partial(LayerNorm, eps=options.pop("norm_eps"))
    try:
        # Asking timm for num_classes=0 would make it skip weights that do not fit, with only a log line.
        model = timm.create_model(name, pretrained=pretrained, **options)
    except Exception as error:  # timm and the hub client raise a dozen types
        hint = " With no network, give a file of its weights." if pretrained and timm.is_model(name) else ""
        raise InputError(f"cannot load the backbone {name!r}: {error}.{hint}") from error
    model.reset_classifier(0)
    return model.train()  # timm hands over its pruned models in eval mode


def _from_transformers(source: str, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    found, architecture = transformers_vit.describe(source), "vit_base_patch16_224"
    model = _create(architecture, False, found.options | options)
    if pretrained:
        _load(model, transformers_vit.state_of(source), source)
    scale = (_IMAGENET if found.mae else {"mean": (0.5,) * 3, "std": (0.5,) * 3}) | found.scale
    model.pretrained_cfg |= scale | {"input_size": (3, *model.patch_embed.img_size)}
    model.origin = Origin(architecture, found.options, "transformers" if pretrained else None, source)
    return model


def _from_file(name: str, path: Path, options: dict[str, Any]) -> nn.Module:
    state, model, changes = read_state(path), _create(name, False, options), {}
    dropped = [f"{part}\\." for part in _classifiers(model)]
    if isinstance(model, VisionTransformer):
        # MAE's fine-tuning averages the patches, and moves the last norm after that.
        if "fc_norm.weight" in state and "norm.weight" not in state and isinstance(model.fc_norm, nn.Identity):
            changes = {"global_pool": "avg"}
            model = _create(name, False, options | changes)
        if changes or _is_mae(state):
            dropped += ["decoder_", "mask_token"]
            model.pretrained_cfg |= _IMAGENET
            logger.info("%s is an MAE checkpoint, so images get ImageNet's mean and std", path.name)
    _load(model, renamed(state, {}, "|".join(dropped) or "(?!)"), path)
    model.origin = Origin(name, changes, "file", str(path))
    return model


def _classifiers(model: Any) -> list[str]:
    names = model.pretrained_cfg.get("classifier") or ()
    return [names] if isinstance(names, str) else list(names)


def _is_mae(state: State) -> bool:
    """It has its decoder, or its fixed position embedding, which is zero for the class token alone."""
    position = state.get("pos_embed")
    fixed = position is not None and position.dim() == 3 and not position[:, :1].any() and bool(position.any())
    return fixed or "decoder_embed.weight" in state


def _load(model: Any, state: State, source: object) -> None:
    stored = state.get("pos_embed")
    if isinstance(model, VisionTransformer) and stored is not None and stored.dim() == 3:
        prefix, grid = 0 if model.no_embed_class else model.num_prefix_tokens, model.patch_embed.grid_size
        side = math.isqrt(max(stored.shape[1] - prefix, 1))
        if side * side + prefix == stored.shape[1] and (side, side) != grid:
            state["pos_embed"] = resample_abs_pos_embed(stored.float(), grid, (side, side), prefix)
    load_strictly(model, state, source)
