"""The choice between a kernel and its reference."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Literal, get_args

import torch

from fundusfast.errors import BackendError, require
from fundusfast.ops import support

Backend = Literal["auto", "reference", "kernels"]

# One value for the process: autograd's threads must see it, and torch.compile guards on a global.
_backend: Backend = "auto"
_worth_fusing = 2**17  # values in a batch's tokens; see `takes_reference`


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Runs every op in the block on one backend.

    "auto": the fastest that works here. "reference": plain PyTorch under autograd.
    "kernels": Triton or C++, else an error; on CPU tensors Triton needs TRITON_INTERPRET=1.
    """
    global _backend
    require(name in get_args(Backend), f"backend must be one of {get_args(Backend)}, not {name!r}")
    previous, _backend = _backend, name
    try:
        yield
    finally:
        _backend = previous


def current_backend() -> Backend:
    return "reference" if is_exporting() else _backend


def is_exporting() -> bool:
    """Exporters and tracers get plain PyTorch, layer by layer, which they can see into."""
    if torch.compiler.is_compiling():
        from fundusfast.ops import traced

        return traced.is_exporting()
    return torch.jit.is_tracing()


def takes_reference(tokens: torch.Tensor, dtype: torch.dtype) -> bool:
    """For a transformer's ops. On a CPU, fusing few tokens only adds calls; in float32 it saves no cast either."""
    if _backend != "auto" or torch.compiler.is_compiling() or type(tokens) is not torch.Tensor:
        return current_backend() == "reference"
    least = _worth_fusing * (8 if dtype == torch.float32 else 1)
    return is_exporting() or (tokens.is_cpu and tokens.numel() < least)


@contextmanager
def fusing_any_size() -> Iterator[None]:
    """So that a small check runs what a large batch would."""
    global _worth_fusing
    previous, _worth_fusing = _worth_fusing, 0
    try:
        yield
    finally:
        _worth_fusing = previous


def takes_kernel(op: str, family: support.Family, like: torch.Tensor, rank: int = 0) -> bool:
    if current_backend() == "reference":
        return False
    why_not = support.why_not
    if torch.compiler.is_compiling():
        from fundusfast.ops.traced import why_not
    # Only the side of the limit matters, and comparing gives a constant even when shapes are symbolic.
    rank = int(rank) if rank > support.MAX_RANK else 0
    reason = why_not(family, like.device, like.dtype, rank, _backend == "kernels")
    if reason is not None and _backend == "kernels":
        raise BackendError(f"{op} has no kernel here: {reason}")
    return reason is None


def leaves(name: str, kernel: bool) -> ModuleType:
    """The leaf ops in file `name`: Triton's or PyTorch's. Both modules offer the same functions."""
    return importlib.import_module(f"fundusfast.{'kernels' if kernel else 'reference'}.{name}")
