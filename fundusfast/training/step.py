"""One step of a stage: forward, loss, backward and the optimiser. Nothing in it waits for the device."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fundusfast.nn import GraphedStep
from fundusfast.training.method import Stage
from fundusfast.training.team import Team


class Through(nn.Module):
    """Calls a function that uses `model`. DDP must wrap the call that makes the loss, and each stage has its own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[..., Tensor], *arguments: Any) -> Tensor:
        return function(*arguments)


class Step:
    """`through` is the model's `Through`, as the team's `averaging` gives it."""

    def __init__(self, stage: Stage, through: nn.Module, team: Team, dtype: torch.dtype, cuda_graph: bool) -> None:
        self.stage, self.through, self.team, self.dtype = stage, through, team, dtype
        self.scaler = torch.amp.GradScaler(team.device.type, enabled=dtype == torch.float16)
        self.graphed = GraphedStep(self._take) if cuda_graph else None
        # Fused SGD leaves its momentum uninitialised if the scaler skips the first step, and reads it in the second.
        if self.scaler.is_enabled() and isinstance(stage.optimizer, torch.optim.SGD):
            for parameter in (p for group in stage.optimizer.param_groups for p in group["params"] if p.requires_grad):
                stage.optimizer.state[parameter].setdefault("momentum_buffer", torch.zeros_like(parameter))

    def __call__(
        self, images: list[Tensor], labels: list[Tensor], counts: Tensor, lr: float, last: bool = True
    ) -> Tensor:
        """Takes one part of a batch, and returns its part of the loss. After the `last`, the optimiser steps."""
        self.streams, self.last = len(images), last
        if self.graphed is None:
            self._configure(lr=lr)
            return self._take(*images, *labels, counts)
        # A graph would keep a number as it was when recorded, so the rate is one of its inputs.
        return self.graphed(*images, *labels, counts, torch.full((), lr, device=self.team.device))

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.stage.optimizer.state_dict()["state"], "scaler": self.scaler.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The optimiser's options stay this run's, and the precision may have changed."""
        optimizer = self.stage.optimizer
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state["optimizer"]})
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])

    def _configure(self, **options: object) -> None:
        for group in self.stage.optimizer.param_groups:
            group.update(options)

    def _take(self, *tensors: Tensor) -> Tensor:
        device = self.team.device
        if self.graphed is not None:
            self._configure(lr=tensors[-1], capturable=device.type == "cuda")
            tensors = tensors[:-1]
        images, labels, counts = list(tensors[: self.streams]), list(tensors[self.streams : -1]), tensors[-1]
        with nullcontext() if self.last else self.team.alone(self.through):
            with torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32):
                loss = self.through(self.stage.loss, images, labels, counts)
            self.scaler.scale(loss * self.team.size).backward()  # the parts are to be summed, and DDP averages
        if self.last:
            self.scaler.step(self.stage.optimizer)
            self.scaler.update()
            self.stage.optimizer.zero_grad()
        return loss.detach()
