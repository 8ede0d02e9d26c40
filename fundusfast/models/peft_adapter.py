"""An `OUCoViT`'s LoRA weights, from and to a folder in PEFT's format. That library is not needed."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from fundusfast.errors import InputError, require, require_new
from fundusfast.models import transformers_vit
from fundusfast.models.checkpoints import listed, read_state, renamed
from fundusfast.models.oucovit import OUCoViT

_PREFIX, _CONFIG, _WEIGHTS = "base_model.model.", "adapter_config.json", "adapter_model.safetensors"
_LORA = re.compile(r"blocks\.(\d+)\.attn\.(qkv|q|k|v|proj)\.lora_A\.weight")
Place = tuple[int, str]  # a block's number, and q, k, v or o


def _pairs(model: Any) -> Iterator[tuple[Place, Tensor, Tensor, float]]:
    """Each target's live A and B, and its scale."""
    for index, block in enumerate(model.blocks):
        for i, name in enumerate(block.qkv_targets if block.lora_qkv is not None else ()):
            yield (index, name), block.lora_qkv.a[i], block.lora_qkv.b[i], block.lora_scale
        if block.lora_proj is not None:
            yield (index, "o"), block.lora_proj.a, block.lora_proj.b, block.lora_scale


@torch.no_grad()
def load_peft(model: OUCoViT, folder: str | Path) -> None:
    """Sets the model's LoRA to an adapter's, made on a timm or a transformers ViT.

    The model's rank and targets must cover the adapter's; what is left over starts at zero. Its alpha may differ.
    The adapter's classifier, if it has one, is not used.
    """
    found, own = _read(Path(folder)), {place: rest for place, *rest in _pairs(model)}
    needs = f"rank {max(len(a) for a, _ in found.values())} and targets {','.join(sorted({t for _, t in found}))}"
    for (index, target), (a, b) in found.items():
        require(index < len(model.blocks), f"{folder} has more blocks than the backbone's {len(model.blocks)}")
        pair: Any = own.get((index, target))
        require(pair is not None and len(a) <= len(pair[0]), f"{folder} needs {needs}")
        sizes = (a.shape[1], len(b)), (pair[0].shape[1], len(pair[1]))
        require(sizes[0] == sizes[1], f"{folder} is for layers of {sizes[0]}, and the backbone's are {sizes[1]}")
    for place, own_a, own_b, scale in _pairs(model):
        own_b.zero_()
        if place in found:
            a, b = found[place]
            own_a[: len(a)], own_b[:, : len(a)] = a, b / scale


def _read(folder: Path) -> dict[Place, tuple[Tensor, Tensor]]:
    """A and B, with the scale in B, and without the ranks that add nothing."""
    require((folder / _CONFIG).is_file(), f"{folder} is not a PEFT adapter's folder: it has no {_CONFIG}")
    older = folder / "adapter_model.bin"
    stored = read_state(older if older.exists() and not (folder / _WEIGHTS).exists() else folder / _WEIGHTS)
    found, unknown = {}, dict.fromkeys(stored)
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        require(config["peft_type"] == "LORA", f"{folder} holds {config['peft_type']}, not LoRA")
        for key, a in stored.items():
            (name,) = renamed({key.removeprefix(_PREFIX): a}, transformers_vit.RENAMES)
            partner = key.replace("lora_A", "lora_B")
            if name.startswith(("head.", "classifier.")):
                del unknown[key]
            elif (match := _LORA.fullmatch(name)) and partner in stored:
                del unknown[key], unknown[partner]
                b = stored[partner].float() * _scale(config, key.removeprefix(_PREFIX), len(a))
                targets = "o" if match[2] == "proj" else match[2]
                for target, part in zip(targets, b.chunk(len(targets)), strict=True):
                    if (used := part.any(0)).any():
                        found[int(match[1]), target] = a.float()[used], part[:, used]
    except InputError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, IndexError, re.error) as error:
        raise InputError(f"{folder} is damaged: {error!r}") from None
    require(not unknown, f"{folder} has more than plain LoRA on a ViT's attention: {listed(list(unknown))}")
    require(bool(found), f"{folder} holds no trained LoRA weights")
    return found


def _scale(config: dict[str, Any], key: str, rank: int) -> float:
    layer, patterns = key.removesuffix(".lora_A.weight"), config.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    return next(own, config["lora_alpha"]) / (math.sqrt(rank) if config.get("use_rslora") else rank)


@torch.no_grad()
def save_peft(model: OUCoViT, folder: str | Path, base: str | None = None, transformers: bool = False) -> None:
    """Writes a new folder for `PeftModel.from_pretrained`, on a timm ViT or else on transformers' `ViTModel`.

    It holds LoRA alone, without the eye adapters and the head. `base` is the backbone's name, for the record.
    """
    layers: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for (index, target), a, b, scale in _pairs(model):
        name = f"layers.{index}.attention.{target}_proj"
        if not transformers:
            name = f"blocks.{index}.attn.{'proj' if target == 'o' else 'qkv'}"
            if target != "o":  # timm packs the three, so each takes ranks of its own and a third of the rows
                b = torch.cat([b if part == target else torch.zeros_like(b) for part in "qkv"])
        layers.setdefault(name, []).append((a, scale * b))
    require(bool(layers), "this model has no LoRA weights")
    state, ranks = {}, {}
    for name, pairs in layers.items():
        state[f"{_PREFIX}{name}.lora_A.weight"] = a = torch.cat([a for a, _ in pairs]).cpu()
        state[f"{_PREFIX}{name}.lora_B.weight"] = torch.cat([b for _, b in pairs], 1).cpu()
        ranks[name.split(".", 2)[2]] = len(a)
    rank = min(ranks.values())
    wider = {name: r for name, r in ranks.items() if r != rank}
    config = {"peft_type": "LORA", "base_model_name_or_path": base, "target_modules": list(ranks)}
    config |= {"r": rank, "lora_alpha": rank, "rank_pattern": wider, "alpha_pattern": wider}  # type: ignore[dict-item]
    require_new(Path(folder))
    Path(folder).mkdir()
    Path(folder, _WEIGHTS).write_bytes(safetensors.torch.save(state, {"format": "pt"}))
    Path(folder, _CONFIG).write_text(json.dumps(config, indent=2) + "\n")
