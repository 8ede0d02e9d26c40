"""Checks and casts that the ops share. None of them reads a tensor's values."""

from functools import reduce

import torch
from torch import Tensor

from fundusfast.errors import InputError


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


def autocast(tensor: Tensor) -> Tensor:
    """The tensor as autocast would hand it to a matrix product."""
    device = tensor.device.type
    if tensor.dtype != torch.float64 and device != "meta" and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def at_least_float32(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, [t.dtype for t in tensors], torch.float32)
