"""`memory="low"` for blocks that run layer by layer: a block keeps only its input, and runs again in backward."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, get_args

import torch
from timm.models.efficientnet import EfficientNet
from timm.models.resnet import ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.checkpoint import checkpoint

from fundusfast.errors import InputError, require
from fundusfast.nn.overrides import override_forward, override_of
from fundusfast.ops.backend import current_backend, use_backend

Memory = Literal["normal", "low"]


def check_memory(memory: str) -> None:
    require(memory in get_args(Memory), f'memory must be "normal" or "low", not {memory!r}')


def set_memory(model: nn.Module, memory: Memory) -> None:
    """Turns the recomputation of each block on or off. Fused blocks see to it themselves, by `low_memory`."""
    fused: list[Any] = [module for module in model.modules() if "low_memory" in vars(module)]
    others = [block for module in model.modules() for block in blocks_of(module) if "low_memory" not in vars(block)]
    if memory == "low" and not fused and not others:
        raise InputError(f'memory="low" needs a timm ViT, EfficientNet or ResNet, not {type(model).__name__}')
    for block in fused:
        block.low_memory = memory == "low"
    for block in others:
        if memory == "low" and override_of(block) is None:
            override_forward(block, recomputed_forward)
        elif memory == "normal" and override_of(block) is recomputed_forward:
            del block.forward


def blocks_of(module: Any) -> list[nn.Module]:
    if isinstance(module, VisionTransformer):
        return list(module.blocks)
    if isinstance(module, EfficientNet):
        return [block for stage in module.blocks for block in stage]
    if isinstance(module, ResNet):
        return [*module.layer1, *module.layer2, *module.layer3, *module.layer4]
    return []


def recomputed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return recomputed(block, partial(type(block).forward, block), *args, **kwargs)


def recomputed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_compiling():  # the compiler recomputes values only, never side effects
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    backend, has_run = current_backend(), False

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_run
        if not has_run:
            has_run = True
            return forward(*args, **kwargs)
        with use_backend(backend), _scratch_statistics(block):
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False, **kwargs)


@contextmanager
def _scratch_statistics(block: nn.Module) -> Iterator[None]:
    """Keeps BatchNorm from counting a recomputed batch twice."""
    norms = [m for m in block.modules() if isinstance(m, _BatchNorm) and m.training]
    real = [(norm, name, buffer) for norm in norms for name, buffer in norm.named_buffers(recurse=False)]
    for norm, name, buffer in real:
        setattr(norm, name, buffer.clone())
    try:
        yield
    finally:
        for norm, name, buffer in real:
            setattr(norm, name, buffer)
