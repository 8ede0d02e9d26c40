"""Checks and casts that the ops share. None of them reads a tensor's values."""

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from fundusfast.errors import BackendError, InputError


def check_tensor(name: str, tensor: Tensor | None, shape: tuple[int | str, ...], device: torch.device) -> None:
    """A string in `shape` names a size that may be anything. None passes, as an optional argument."""
    if tensor is None:
        return
    fits = tensor.dim() == len(shape)
    for actual, wanted in zip(tensor.shape, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or actual == wanted)
    if not fits:
        raise InputError(f"{name} must have shape ({', '.join(map(str, shape))}), not {tuple(tensor.shape)}")
    if tensor.device != device:
        raise InputError(f"{name} is on {tensor.device}, but the input is on {device}")


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast would hand the tensor to a matrix product."""
    device = tensor.device.type
    if tensor.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return tensor.dtype


def at_least_float32(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, [t.dtype for t in tensors], torch.float32)


def refuse_second_derivative() -> None:
    """For the start of a hand-written backward, where autograd records only under `create_graph`."""
    if torch.is_grad_enabled():
        raise BackendError('a fused block has no second derivative; run it under ff.use_backend("reference")')


def split_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    """Views of `flat` with the tensors' shapes. A custom op may not return several views of one buffer itself."""
    pieces = flat.split([t.numel() for t in tensors])
    return [piece.view(t.shape) for piece, t in zip(pieces, tensors, strict=True)]
