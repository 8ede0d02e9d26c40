"""One step of a stage: forward, loss, backward and the optimiser. Nothing in it waits for the device."""

import torch
from torch import Tensor

from fundusfast.nn import GraphedStep
from fundusfast.training.method import Stage


class Step:
    def __init__(self, stage: Stage, device: torch.device, dtype: torch.dtype, cuda_graph: bool) -> None:
        self.stage, self.device, self.dtype = stage, device, dtype
        self.scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        self.graphed = GraphedStep(self._take) if cuda_graph else None

    def __call__(self, images: list[Tensor], labels: list[Tensor], lr: float) -> Tensor:
        """Returns the loss."""
        self.streams = len(images)
        if self.graphed is None:
            self._configure(lr=lr)
            return self._take(*images, *labels)
        # A graph would keep a number as it was when recorded, so the rate is one of its inputs.
        return self.graphed(*images, *labels, torch.full((), lr, device=self.device))

    def _configure(self, **options: object) -> None:
        for group in self.stage.optimizer.param_groups:
            group.update(options)

    def _take(self, *tensors: Tensor) -> Tensor:
        if self.graphed is not None:
            self._configure(lr=tensors[-1], capturable=self.device.type == "cuda")
            tensors = tensors[:-1]
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.stage.loss(list(tensors[: self.streams]), list(tensors[self.streams :]))
        self.scaler.scale(loss).backward()
        self.scaler.step(self.stage.optimizer)
        self.scaler.update()
        self.stage.optimizer.zero_grad()
        return loss.detach()
