"""Forward and backward of each op, against its plain PyTorch reference, eager and compiled."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from fundusfast.diagnostics import samples
from fundusfast.diagnostics.samples import Sample, incoming_gradients
from fundusfast.diagnostics.timing import Measurements, Variant, compare
from fundusfast.ops.backend import Backend, use_backend


def workloads(size: str) -> dict[str, Callable[[], Sample]]:
    """A batch of the papers' models or, unless `size` is "paper", 8 images of ViT-S or EfficientNet-B0."""
    tokens, maps = ((64, 197, 768), (8, 1536, 16, 21)) if size == "paper" else ((8, 197, 384), (8, 1280, 8, 8))
    planes = (8, 24, 128, 163) if size == "paper" else (8, 24, 64, 64)
    points = 20_000 if size == "paper" else 1_000
    return {
        f"lap_flatten {maps}": partial(samples.lap, maps),
        f"mbconv {planes}": partial(samples.mbconv, planes, 144),
        f"lora_qkv {tokens}": partial(samples.qkv, tokens),
        f"lora_proj_adapter {tokens}": partial(samples.projection, tokens, width=1),
        f"lora_proj_adapter {tokens}, dropout": partial(samples.projection, tokens, width=1, dropout=0.1),
        f"vit_block {tokens}": partial(samples.block, tokens, width=1, heads=tokens[2] // 64),
        f"log_ndtr2, {points} points": partial(samples.ndtr, points),
        "copula_nll, 32 patients": partial(samples.copula, 32),
    }


def variant(sample: Sample, backend: Backend) -> Variant:
    grads, trained = incoming_gradients(sample.forward()), list(sample.trained.values())
    held = [t for t in sample.inputs.values() if isinstance(t, torch.Tensor)]
    return Variant(lambda: torch.autograd.grad(sample.forward(), trained, grads), backend, held)


def measure(sample: Sample, compiled: bool, seconds: float) -> Measurements:
    variants = {"fundusfast": variant(sample, "auto"), "eager": variant(sample, "reference")}
    if compiled:
        torch.compiler.reset()
        function = torch.compile(sample.function, dynamic=False)
        with use_backend("reference"):
            variants["compiled"] = variant(replace(sample, function=function), "reference")
    return compare(variants, sample.device, seconds)


def run(
    size: str, device: torch.device, dtype: torch.dtype, compiled: bool, seconds: float
) -> Iterator[tuple[str, Measurements]]:
    for name, make in workloads(size).items():
        yield name, measure(make().to(device, dtype, autocast=True), compiled, seconds)
