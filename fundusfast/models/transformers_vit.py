"""A ViT in the format of Hugging Face's transformers, as timm's options and keys. That library is not needed."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub
import torch
from huggingface_hub.errors import EntryNotFoundError

from fundusfast.errors import InputError, require
from fundusfast.models.checkpoints import State, read_state, renamed

# Hubs hold the names of version 4, and models in memory have those of version 5.
RENAMES = {
    r"^vit\.": "",
    r"^(encoder\.layer|layers)\.": "blocks.",
    r"\.attention\.(?:attention\.)?([qkv])(?:uery|ey|alue|_proj)\.": r".attn.\1.",
    r"\.attention\.(output\.dense|o_proj)\.": ".attn.proj.",
    r"\.intermediate\.dense\.": ".mlp.fc1.",
    r"\.output\.dense\.": ".mlp.fc2.",
    r"\.layernorm_before\.": ".norm1.",
    r"\.layernorm_after\.": ".norm2.",
    r"^layernorm\.": "norm.",
    r"^embeddings\.cls_token": "cls_token",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings\.projection\.": "patch_embed.proj.",
}


class Described(NamedTuple):
    options: dict[str, Any]  # for `create_backbone`
    scale: dict[str, Any]  # `mean` and `std` of the input, if it states them
    mae: bool


def describe(source: str) -> Described:
    """`source` is a folder, or a name on the hub."""
    try:
        config = json.loads(_file(source, "config.json").read_bytes())
        kind = config.get("model_type")
        require(kind in ("vit", "vit_mae"), f"{source} must be a transformers ViT, and its model_type is {kind!r}")
        require(config.get("hidden_act", "gelu") == "gelu", f"{source} must use GELU, not {config.get('hidden_act')}")
        options = {
            "embed_dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "num_heads": config["num_attention_heads"],
            "mlp_ratio": (config["intermediate_size"] + 0.5) / config["hidden_size"],  # timm rounds the width down
            "patch_size": config["patch_size"],
            "img_size": config["image_size"],
            "qkv_bias": config.get("qkv_bias", True),
            "norm_eps": config.get("layer_norm_eps", 1e-12),
        }
        path = _find(source, "preprocessor_config.json")
        stated = json.loads(path.read_bytes()) if path else {}
        scale = {name: tuple(stated[f"image_{name}"]) for name in ("mean", "std") if f"image_{name}" in stated}
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"the configuration of {source} is damaged: {error!r}") from None
    unscaled = {"mean": (0.0,) * 3, "std": (1.0,) * 3}
    return Described(options, scale if stated.get("do_normalize", True) else unscaled, kind == "vit_mae")


def state_of(source: str) -> State:
    """Without its pooler, classifier or decoder."""
    stored = read_state(_file(source, "model.safetensors", "pytorch_model.bin"))
    state = renamed(stored, RENAMES, dropped=r"(pooler|classifier|decoder)\.|embeddings\.mask_token")
    for query in [key for key in state if ".attn.q." in key]:
        keys = [query.replace(".q.", f".{part}.") for part in "qkv"]
        if all(key in state and state[key].shape == state[query].shape for key in keys):
            state[query.replace(".q.", ".qkv.")] = torch.cat([state.pop(key) for key in keys])
    return state


def _file(source: str, *names: str) -> Path:
    for name in names:
        if path := _find(source, name):
            return path
    raise InputError(f"{source} has no {' or '.join(names)}")


def _find(source: str, name: str) -> Path | None:
    if Path(source).is_dir():
        return Path(source, name) if Path(source, name).is_file() else None
    try:
        return Path(huggingface_hub.hf_hub_download(source, name))
    except Exception as error:  # the hub client raises a dozen types
        if isinstance(error, EntryNotFoundError) and name != "config.json":
            return None
        raise InputError(f"{source!r} is not a folder, and cannot be fetched from the hub: {error}") from None
