"""The choice of loader, and what the two have in common."""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fundusfast.data import torch_loader
from fundusfast.data.augmentation import Views
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.errors import require


def has_dali() -> bool:
    return importlib.util.find_spec("nvidia") is not None and importlib.util.find_spec("nvidia.dali") is not None


def choose_loader(name: str, device: torch.device) -> str:
    """The automatic choice is DALI where it can decode on a GPU."""
    require(name in ("auto", "dali", "torch"), f"loader must be auto, dali or torch, not {name!r}")
    require(name != "dali" or has_dali(), 'the DALI loader needs the extra "dali": pip install ".[dali]"')
    if name == "auto":
        return "dali" if device.type == "cuda" and has_dali() else "torch"
    return name


@dataclass(frozen=True)
class Loader:
    preprocessing: Preprocessing
    device: torch.device
    name: str = "auto"

    def __call__(self, batches: Sequence[Sequence[Views]], mixup: float | None = None) -> Iterator[list[Tensor]]:
        """For each batch, a normalised float32 (n, 3, H, W) tensor on the device for each of its streams.

        One stream is plain loading, and two are the left and the right eyes. With `mixup`, the two are target
        and source, and the second tensor is mixup · target + (1 − mixup) · source.
        """
        if not batches:
            return iter(())
        if choose_loader(self.name, self.device) == "torch":
            return torch_loader.load(batches, self.preprocessing, self.device, mixup)
        from fundusfast.data import dali_loader

        return dali_loader.load(batches, self.preprocessing, self.device, mixup)
