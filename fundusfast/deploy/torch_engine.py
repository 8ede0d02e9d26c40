"""A run folder's model, in PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from fundusfast.data.augmentation import Views
from fundusfast.data.loader import Loader, choose_loader
from fundusfast.data.manifest import ImageFile
from fundusfast.deploy.engine import Batch, Engine
from fundusfast.diagnostics import device_memory
from fundusfast.diagnostics.machine import choose_device
from fundusfast.diagnostics.memory import SLACK
from fundusfast.evaluation.predictions import forward, without_tf32
from fundusfast.models import OUCoViT
from fundusfast.ops.augment import augment
from fundusfast.training import run_folder
from fundusfast.training.config import RunConfig


@dataclass
class TorchEngine(Engine):
    model: Any
    config: RunConfig
    device: torch.device
    loader: str = "torch"

    def __post_init__(self) -> None:
        self.on_gpu = self.device.type == "cuda"

    @classmethod
    def open(
        cls, run: Path, device: str, loader: str = "auto", base: str | Path | None = None, limit: int | None = None
    ) -> Self:
        where = choose_device(device)
        loader = choose_loader("torch" if loader == "auto" else loader, where)
        model = run_folder.load(run, base=base)
        if isinstance(model, OUCoViT):  # before it moves, so that a GPU holds one copy
            model.merged(inplace=True)
        if limit is not None:
            device_memory.hold_under(limit, where)
        return cls(model.to(where), model.config, where, loader)

    @torch.no_grad()
    @without_tf32()
    def __call__(self, batch: Batch) -> np.ndarray:
        return forward(self.model, *self._inputs(batch)).cpu().numpy()

    def memory(self, one_image: Batch) -> tuple[float, float]:
        each = SLACK * device_memory.peak_of(lambda: self(one_image), self.device)
        return device_memory.in_use(self.device), each

    def draw_saliency(self, path: Path, one_image: Batch, values: Mapping[str, float]) -> None:
        from fundusfast.evaluation.saliency import write_overlay

        write_overlay(path, self.model, *self._inputs(one_image), self.config.preprocessing, values)

    def _inputs(self, batch: Batch) -> tuple[Tensor, Tensor]:
        canvas, eyes = self.config.preprocessing, torch.from_numpy(batch.eyes).to(self.device)
        views = Views.plain(batch.files or [ImageFile("")] * len(eyes))
        if self.loader == "dali" and batch.files:
            return next(Loader(canvas, self.device, "dali")([[views]]))[0], eyes
        canvases = torch.from_numpy(batch.canvases).to(self.device)
        return augment(canvases, views.warp, views.colour, canvas.mean, canvas.std).permute(0, 3, 1, 2), eyes
