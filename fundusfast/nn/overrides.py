"""Replacing one module's `forward`, and noticing what users have attached to it."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn


def override_forward(module: nn.Module, forward: Callable[..., Any]) -> None:
    # On the instance, so its class and keys stay; a partial, unlike a closure, survives deepcopy and pickle.
    module.forward = partial(forward, module)


def override_of(module: nn.Module) -> Any:
    """The function that stands in for the class's `forward`, if any."""
    forward = module.__dict__.get("forward")
    return forward.func if isinstance(forward, partial) else forward


def is_watched(module: nn.Module, ours: Any = None) -> bool:
    """Whether bypassing the module would skip a hook, or a `forward` other than `ours`."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    forward = override_of(module)
    return bool(hooks) or (forward is not None and forward is not ours)
