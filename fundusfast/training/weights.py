"""The part of a model that training changes, and its moving average."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn


def changing_state(model: nn.Module) -> dict[str, Tensor]:
    """The live tensors of the `state_dict`, less the frozen parameters."""
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    return {name: tensor for name, tensor in model.state_dict().items() if name not in frozen}


class MovingAverage:
    """Of the weights and BatchNorm statistics; a decay of 0 turns it off. `AveragedModel` would copy a frozen ViT."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.live = [t for t in changing_state(model).values() if t.is_floating_point()] if decay else []
        self.average = [t.clone() for t in self.live]
        self.decay, self.steps = decay, 0

    def update(self) -> None:
        if self.live:
            self.steps += 1
            decay = min(self.decay, self.steps / (self.steps + 2))  # at first, each step weighs as its number
            get_ema_multi_avg_fn(decay)(self.average, self.live, self.steps)

    def state_dict(self) -> dict[str, Any]:
        return {"average": self.average, "steps": self.steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps = state["steps"]
        for average, stored in zip(self.average, state["average"], strict=True):
            average.copy_(stored)

    @contextmanager
    def applied(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, average in zip(self.live, self.average, strict=True):
            kept = live.clone()
            live.copy_(average)
            average.copy_(kept)
