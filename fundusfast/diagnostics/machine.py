"""The device, its precision, and the versions that results depend on."""

import platform
from importlib import metadata

import torch

from fundusfast import __version__
from fundusfast.errors import InputError, require

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = name.partition(":")
    if name == "cpu":
        return torch.device("cpu")
    require(kind == "cuda" and (index or "0").isdecimal(), f"device must be auto, cpu, cuda or cuda:N, not {name!r}")
    if int(index or 0) >= torch.cuda.device_count():
        raise InputError(f"there is no device {name}: torch sees {torch.cuda.device_count()} GPUs")
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def choose_dtype(precision: str, device: torch.device) -> torch.dtype:
    """Automatic precision is bfloat16 where the hardware multiplies it, float16 on older tensor cores, else float32."""
    require(precision in ("auto", *DTYPES), f"precision must be auto, fp32, bf16 or fp16, not {precision!r}")
    if precision != "auto":
        return DTYPES[precision]
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        return torch.bfloat16 if major >= 8 else torch.float16 if major == 7 else torch.float32
    native = any(torch.cpu.get_capabilities().get(flag) for flag in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def name_of(dtype: torch.dtype) -> str:
    return next(name for name, known in DTYPES.items() if known == dtype)


def describe(device: torch.device) -> dict[str, str]:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        name = f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB"
    else:
        name = (
            f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"
        )
    facts = {"device": name, "fundusfast": __version__, "python": platform.python_version(), "torch": torch.__version__}
    if device.type == "cuda":
        facts["cuda"] = str(torch.version.cuda)
    for package in ("triton", "timm", "nvidia-dali-cuda130"):
        try:
            facts[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            facts[package] = "not installed"
    return facts
