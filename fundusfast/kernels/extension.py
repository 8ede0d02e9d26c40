"""Loads the C++ extension and calls it on a tensor's device and current stream."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor


@cache
def _module() -> ModuleType:
    return importlib.import_module("fundusfast._C")


@cache
def problem(device: torch.device) -> str | None:
    """Why the extension cannot serve `device`, or None if it can."""
    try:
        module = _module()
    except ImportError as error:
        return f"the C++ extension is not built ({error}); reinstall with a C++ compiler on the PATH"
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return "the C++ extension serves CPUs and NVIDIA GPUs only"
    with torch.cuda.device(device):
        reason = module.cuda_problem(torch.cuda.current_device())
    return f"the C++ extension cannot use this GPU: {reason}" if reason else None


def call(name: str, sizes: tuple[int, ...], *tensors: Tensor) -> None:
    """Runs `name` in the first tensor's dtype. Outputs must be contiguous; inputs are made so."""
    dense = [t.contiguous() for t in tensors]
    first = dense[0]
    function = getattr(_module().float64 if first.dtype == torch.float64 else _module().float32, name)
    arguments = (*sizes, *(t.data_ptr() for t in dense))
    if first.is_cuda:
        with torch.cuda.device(first.device):
            function(first.device.index, torch.cuda.current_stream().cuda_stream, *arguments)
    else:
        function(-1, 0, *arguments)
