"""The choice of loader, and what the two have in common."""

import importlib.util
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fundusfast.data import torch_loader
from fundusfast.data.augmentation import Views
from fundusfast.data.cache import ImageCache
from fundusfast.data.preprocessing import Preprocessing
from fundusfast.errors import BackendError, require

MAX_DIFFERENCE = 2  # grey levels. Photographs differ by under 1; a wrong crop or channel order, by far more


def has_dali() -> bool:
    return importlib.util.find_spec("nvidia") is not None and importlib.util.find_spec("nvidia.dali") is not None


def choose_loader(name: str, device: torch.device, cached: bool = False) -> str:
    """For training. The automatic choice is DALI where it can decode on a GPU what is not in the cache."""
    require(name in ("auto", "dali", "torch"), f"loader must be auto, dali or torch, not {name!r}")
    require(name != "dali" or has_dali(), 'the DALI loader needs the extra "dali": pip install ".[dali]"')
    if name == "auto":
        return "dali" if device.type == "cuda" and has_dali() and not cached else "torch"
    return name


@dataclass(frozen=True)
class Loader:
    preprocessing: Preprocessing
    device: torch.device
    name: str = "torch"
    cache: ImageCache | None = None

    def __call__(self, batches: Iterable[Sequence[Views]], mixup: float | None = None) -> Iterator[list[Tensor]]:
        """For each batch, a normalised float32 (n, 3, H, W) tensor on the device for each of its streams.

        One stream is plain loading, and two are the left and the right eyes. With `mixup`, the two are target
        and source, and the second tensor is mixup · target + (1 − mixup) · source. No batch is larger than the first.
        """
        if self.name == "torch":
            return torch_loader.load(batches, self.preprocessing, self.device, mixup, self.cache)
        from fundusfast.data import dali_loader

        return dali_loader.load(batches, self.preprocessing, self.device, mixup)

    def require_agreement(self, batch: Sequence[Views], mixup: float | None) -> float:
        """The mean difference from the PyTorch loader's batch, in grey levels. A large one is an error."""
        ours, theirs = (torch.cat(next(loader([batch], mixup))) for loader in (self, replace(self, name="torch")))
        levels = 255 * torch.tensor(self.preprocessing.std, device=self.device)[:, None, None]
        difference = ((ours - theirs) * levels).abs().mean().item()
        if not difference <= MAX_DIFFERENCE:
            raise BackendError(
                f"DALI's first batch differs from the PyTorch loader's by {difference:.1f} grey levels on average, "
                f"and at most {MAX_DIFFERENCE} are allowed; train with `--loader torch`"
            )
        return difference
