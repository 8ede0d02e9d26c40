"""The processes that share a run: one, or those that `torchrun` started."""

import atexit
import datetime
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fundusfast.diagnostics.machine import choose_device
from fundusfast.errors import InputError, require


class Team:
    """Of one. The first process, of rank 0, alone touches the run folder."""

    rank, size = 0, 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def first_on_each_machine(self) -> AbstractContextManager[None]:
        """The other processes run the block afterwards, and find what the first has downloaded and cached."""
        return nullcontext()

    def averaging(self, module: nn.Module) -> nn.Module:
        """A module whose backward averages the gradients over the team."""
        return module

    def alone(self, averaging: nn.Module) -> AbstractContextManager[None]:
        """Inside, gradients only accumulate."""
        return nullcontext()

    def gather[Item](self, item: Item) -> list[Item]:
        return [item]

    def from_first(self, item: Any) -> Any:
        return item

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        pass


class _Processes(Team):
    def __init__(self, device: torch.device) -> None:
        try:
            import accelerate
        except ImportError:
            raise InputError('torchrun needs the extra "distributed": pip install ".[distributed]"') from None
        options = [
            accelerate.InitProcessGroupKwargs(timeout=datetime.timedelta(hours=6)),  # the first reads every image
            accelerate.DistributedDataParallelKwargs(broadcast_buffers=False),
        ]
        self.accelerator = accelerate.Accelerator(
            cpu=device.type == "cpu", mixed_precision="no", kwargs_handlers=options
        )
        atexit.register(_leave)
        self.utils: Any = accelerate.utils
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        self.device = device if device.type == "cpu" else self.accelerator.device

    def first_on_each_machine(self) -> AbstractContextManager[None]:
        return self.accelerator.local_main_process_first()

    def averaging(self, module: nn.Module) -> nn.Module:
        return self.accelerator.prepare_model(module)

    def alone(self, averaging: nn.Module) -> AbstractContextManager[None]:
        return self.accelerator.no_sync(averaging)

    def gather[Item](self, item: Item) -> list[Item]:
        return self.utils.gather_object([item])

    def from_first(self, item: Any) -> Any:
        return self.utils.broadcast_object_list([item])[0]

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        self.utils.broadcast(list(tensors))


def _leave() -> None:
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def join_team(device: str) -> Team:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return Team(choose_device(device))
    require(":" not in device, f"under torchrun each process takes its own GPU, so device cannot be {device}")
    return _Processes(choose_device(device))
