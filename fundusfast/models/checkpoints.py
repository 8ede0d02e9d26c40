"""Files of weights: reading one safely, and loading it strictly."""

import argparse
import pickle
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fundusfast.errors import InputError, require

State = dict[str, Tensor]
_LISTED = 8


def read_state(path: Path) -> State:
    """A state dict, out of its training checkpoint and of DDP's prefix. No code in the file is run."""
    require(path.is_file(), f"{path} is not a file of weights" if path.exists() else f"{path} does not exist")
    try:
        if path.suffix == ".safetensors":
            found: Any = safetensors.torch.load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):  # MAE stores its options in one
                found = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} is damaged, or holds objects beside its tensors that could run code as they load. "
            "Ask for a file of the tensors alone, such as safetensors"
        ) from None
    except Exception as error:  # the readers raise many types
        raise InputError(f"cannot load {path}: {error}") from None
    for key in ("model", "state_dict"):
        found = found.get(key, found) if isinstance(found, Mapping) else found
    require(isinstance(found, Mapping) and len(found) > 0, f"{path} holds no state dict")
    others = [str(key) for key, value in found.items() if not (isinstance(key, str) and isinstance(value, Tensor))]
    require(not others, f"{path} is not a state dict; these are not tensors: {listed(others)}")
    return {key.removeprefix("module."): value for key, value in found.items()}


def renamed(state: Mapping[str, Tensor], renames: Mapping[str, str], dropped: str = "(?!)") -> State:
    """Each key goes through all the `renames`, which are regular expressions. Those that then match `dropped` go."""
    found = {}
    for key, tensor in state.items():
        for pattern, replacement in renames.items():
            key = re.sub(pattern, replacement, key)
        if not re.match(dropped, key):
            found[key] = tensor
    return found


def load_strictly(model: nn.Module, state: State, source: object, absent: Collection[str] = ()) -> None:
    """All of it or nothing. The model keeps its own values for the keys in `absent`."""
    own = model.state_dict()
    faults = {
        "missing": [key for key in own if key not in state and key not in absent and "num_batches_tracked" not in key],
        "unexpected": [key for key in state if key not in own],
        "size mismatch": [
            f"{key} is {tuple(tensor.shape)} for {tuple(own[key].shape)}"
            for key, tensor in state.items()
            if key in own and tensor.shape != own[key].shape
        ],
    }
    lines = "".join(f"\n  {fault} ({len(keys)}): {listed(keys)}" for fault, keys in faults.items() if keys)
    require(not lines, f"{source} does not fit the model:{lines}")
    model.load_state_dict(state, strict=False)


class Uninitialised(TorchFunctionMode):
    """Skips the random draws, most of the time that it takes to build a model. For one that is then loaded strictly."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        if getattr(function, "__name__", "") in ("uniform_", "normal_", "kaiming_uniform_", "erfinv_"):
            return (arguments[0] if arguments else options["tensor"]).detach().zero_()
        return function(*arguments, **options or {})


def listed(keys: list[str]) -> str:
    return ", ".join(keys[:_LISTED]) + (f", and {len(keys) - _LISTED} more" if len(keys) > _LISTED else "")
