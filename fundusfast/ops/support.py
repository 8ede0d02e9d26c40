"""Whether a kernel can serve a device, dtype and size, and if not, why."""

import importlib.util
import os
import shutil
from functools import cache
from typing import Literal

import torch

from fundusfast.kernels import extension

Family = Literal["Triton", "C++"]
MAX_RANK = 64  # of LoRA, and the adapter's width: a program keeps that many columns in registers


def why_not(family: Family, device: torch.device, dtype: torch.dtype, rank: int, demanded: bool) -> str | None:
    """The reason that no kernel of this family will run, or None. Only a `demanded` one is interpreted."""
    if family == "C++":
        return extension.problem(device)
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"the Triton kernels do not serve {dtype}"
    if rank > MAX_RANK:
        return f"the Triton kernels serve ranks and adapter widths up to {MAX_RANK}, not {rank}"
    return _triton_problem(device, demanded)


@cache
def _triton_problem(device: torch.device, demanded: bool) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None if demanded else "Triton is in interpreter mode, which is only for testing"
    if device.type != "cuda" or torch.version.hip:
        return "Triton needs an NVIDIA GPU" + (", or TRITON_INTERPRET=1" if demanded else "")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"Triton needs compute capability 8.0, and this card has {major}.{minor}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton builds its launchers with a C compiler, and none is on the PATH"
    return None
