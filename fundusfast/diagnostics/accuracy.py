"""Each op against its float64 reference, beside stock PyTorch in the same dtype."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from fundusfast.diagnostics import samples
from fundusfast.diagnostics.samples import Sample
from fundusfast.errors import BackendError
from fundusfast.ops.backend import Backend, fusing_any_size
from fundusfast.ops.support import why_not


def relative_error(value: Tensor, exact: Tensor) -> float:
    return float((value.double() - exact).norm() / exact.norm().clamp_min(1e-300))


def errors(sample: Sample, backend: Backend) -> dict[str, tuple[float, float]]:
    """For each output and gradient, the relative error of `backend` and that of stock PyTorch."""
    exact = sample.to(sample.device, torch.float64).results("reference")
    with fusing_any_size():
        ours, stock = sample.results(backend), sample.results("reference")
    return {name: (relative_error(ours[name], t), relative_error(stock[name], t)) for name, t in exact.items()}


@dataclass(frozen=True)
class Check:
    op: str
    backend: str
    reason: str | None  # why not the kernel
    error: float = float("nan")  # the largest of any output or gradient
    stock_error: float = float("nan")
    failure: str | None = None


def standard_samples(rank: int = 8, width: int = 4, dropout: float = 0.1) -> list[Sample]:
    shape = (24, 35, 192)
    return [
        samples.lap((2, 96, 16, 21)),
        *samples.cnn_samples(),
        samples.qkv(shape, rank, dropout=dropout),
        samples.projection(shape, rank, width, dropout=dropout),
        samples.block(shape, rank, width, dropout=dropout, heads=3, depth=2, first_token=True),
        samples.ndtr(),
        samples.copula(),
    ]


def check(sample: Sample, device: torch.device, dtype: torch.dtype) -> Check:
    """Runs the op as training would: on the automatic backend, under autocast to `dtype`."""
    lora_a = sample.inputs.get("lora_a", sample.inputs.get("qkv_lora_a"))
    reason = why_not(sample.family, device, dtype, 0 if lora_a is None else lora_a.shape[-2], demanded=False)
    backend = "PyTorch" if reason else "CUDA" if sample.family == "C++" and device.type == "cuda" else sample.family
    try:
        found = errors(sample.to(device, dtype, autocast=True), "auto")
    except Exception as error:  # a broken toolchain can raise anything, and the other ops still need checking
        return Check(sample.op, backend, reason, failure=f"{type(error).__name__}: {error}")
    # This looks for a faulty kernel. The floor keeps the luck of rounding on a few numbers from stopping a run.
    floor = max(2 * torch.finfo(dtype).eps if sample.family == "Triton" else 0, 1e-5)
    wrong = [
        f"{name} is off by {ours:.1e}, PyTorch by {stock:.1e}"
        for name, (ours, stock) in found.items()
        if not ours <= max(2 * stock, floor)
    ]
    ours, stock = (max(column) for column in zip(*found.values(), strict=True))
    return Check(sample.op, backend, reason, ours, stock, "; ".join(wrong) or None)


def require_sound(chosen: Iterable[Sample], device: torch.device, dtype: torch.dtype) -> None:
    for sample in chosen:
        if failure := check(sample, device, dtype).failure:
            raise BackendError(
                f"{sample.op} does not match its reference on {device} in {dtype}: {failure}. "
                "Train with `--backend reference`, and please report the output of `fundusfast doctor`"
            )
