"""Loads the C++ extension and calls it on a tensor's device and current stream."""

import importlib
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

BLOCK = 256  # threads of a CUDA block. Up to this many rows make one block, which can also add them up
_GPU_SCRATCH = 2**23  # doubles; past this, a thread takes several rows
_POINTS_A_THREAD = 8192  # fewer do not repay starting one
_DTYPES = {
    dtype: code  # Dtype in csrc/jobs.h
    for code, dtype in enumerate([torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.bool])
}


@cache
def _module() -> ModuleType:
    return importlib.import_module("fundusfast._C")


@cache
def cpu_lanes() -> int:
    """Doubles to a vector. It follows torch's choice of instructions, which ATEN_CPU_CAPABILITY overrides."""
    return {"AVX512": 8, "AVX2": 4}.get(torch.backends.cpu.get_cpu_capability(), 1)


@cache
def problem(device: torch.device) -> str | None:
    """Why the extension cannot serve `device`, or None if it can."""
    try:
        module = _module()
    except ImportError as error:
        advice = "reinstall with a C++ compiler on the PATH; to run from within a clone, use `pip install -e .`"
        return f"the C++ extension is not built ({error}); {advice}"
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return "the C++ extension serves CPUs and NVIDIA GPUs only"
    with torch.cuda.device(device):
        reason = module.cuda_problem(torch.cuda.current_device())
    return f"the C++ extension cannot use this GPU: {reason}" if reason else None


@cache
def has_attention() -> bool:
    """Whether csrc/attention.cpp is built and worth running. With AMX, PyTorch's own kernel has faster products."""
    found = torch.cpu.get_capabilities()
    suits = cpu_lanes() == 8 and bool(found.get("avx512_bf16")) and not found.get("amx_bf16")
    return suits and problem(torch.device("cpu")) is None and hasattr(_module(), "attend")


def attend(sums: Tensor, q: Tensor, k: Tensor, *others: Tensor) -> None:
    """Runs the job of csrc/attention.h. The others are v and out; for backward, also grad, d_q, d_k and d_v."""
    threads, (images, heads, queries, d), keys = torch.get_num_threads(), q.shape, k.shape[2]
    scratch = torch.empty(threads * _module().attention_scratch(keys, d), dtype=torch.int32, device="cpu")
    views = [(t.data_ptr(), *t.stride()[:3]) for t in (sums, q, k, *others)]
    _module().attend((images, heads, queries, keys, d), views, threads, scratch.data_ptr())


def augment(out: Tensor, inputs: list[Tensor], share: float) -> None:
    """Runs the job of csrc/augment.h on dense tensors."""
    threads = max(1, min(torch.get_num_threads(), len(out)))
    _module().augment(*out.shape[:3], [t.data_ptr() for t in (out, *inputs)], share, threads, cpu_lanes())


def call(name: str, tensors: tuple[Tensor, ...], rows: int, *arguments: float, cost: int = 1, scratch: int = 0) -> None:
    """Runs the job `name` over `rows` rows of tensors that have at most two dimensions, and any strides.

    A row takes about as long as `cost` points of log Φ₂, and needs `scratch` doubles while it is worked on.
    """
    device = tensors[0].device
    tensors = tuple(t if t.dtype in _DTYPES else t.double() for t in tensors)
    views = [(t.data_ptr(), _DTYPES[t.dtype], *t.stride()) for t in tensors]
    if device.type == "cuda":
        lanes, workers = 1, max(1, min(rows, max(BLOCK, _GPU_SCRATCH // max(scratch, 1))))
    else:
        lanes, workers = cpu_lanes(), min(torch.get_num_threads(), 1 + rows * cost // _POINTS_A_THREAD)
    space = torch.empty(workers * lanes * scratch, dtype=torch.float64, device=device)
    function, crew = getattr(_module(), name), (workers, space.data_ptr(), scratch)
    if device.type == "cuda":
        with torch.cuda.device(device):
            function((device.index, torch.cuda.current_stream().cuda_stream, lanes), crew, views, rows, *arguments)
    else:
        function((-1, 0, lanes), crew, views, rows, *arguments)
