"""Whole training steps (forward, loss, backward, optimiser), ours beside stock PyTorch doing the same work."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import peft
import timm
import torch
import torch.nn.functional as F
from torch import nn

import fundusfast as ff
from fundusfast.diagnostics.timing import Measurements, Variant, compare
from fundusfast.ops.backend import Backend


@dataclass(frozen=True)
class Sizes:
    vit: str
    patients: int
    cnn: str
    images: tuple[int, ...]


SIZES = {
    "paper": Sizes("vit_base_patch16_224", 32, "efficientnet_b3_pruned", (8, 3, 512, 650)),
    "small": Sizes("vit_small_patch16_224", 4, "efficientnet_b0", (8, 3, 256, 256)),
    "tiny": Sizes("test_vit", 1, "test_efficientnet", (2, 3, 64, 96)),
}


@dataclass(frozen=True)
class Workload:
    title: str
    model: nn.Module  # stock PyTorch when it runs on the reference backend
    inputs: list[torch.Tensor]
    optimizer: Callable[..., torch.optim.Optimizer]
    prepare: Callable[[nn.Module], nn.Module] = lambda model: model


def _adam(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.Adam(parameters, 1e-4, fused=True)


def _sgd(parameters: list[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, 1e-3, momentum=0.95, weight_decay=1e-4, fused=True)


def oucovit(sizes: Sizes) -> Workload:
    model = ff.OUCoViT(sizes.vit, pretrained=False)
    eyes = [torch.randn(sizes.patients, 3, *model.backbone.patch_embed.img_size) for _ in range(2)]
    return Workload(f"OUCoViT, {sizes.vit}, {sizes.patients} patients", model, eyes, _adam)


def cdcl(sizes: Sizes) -> Workload:
    images = torch.randn(sizes.images).contiguous(memory_format=torch.channels_last)
    return Workload(f"CdCL, {sizes.cnn}, {sizes.images}", ff.CdCL(sizes.cnn, 3, pretrained=False), [images], _sgd)


def fuse(sizes: Sizes) -> Workload:
    vit = timm.create_model(sizes.vit, num_classes=2)
    model = peft.get_peft_model(
        vit, peft.LoraConfig(r=8, target_modules=r".*attn\.(qkv|proj)", modules_to_save=["head"])
    )
    images = torch.randn(2 * sizes.patients, 3, *vit.patch_embed.img_size)
    return Workload(f"fuse(), timm + PEFT {sizes.vit}, {len(images)} images", model, [images], _adam, ff.fuse)


WORKLOADS = {"oucovit": oucovit, "cdcl": cdcl, "fuse": fuse}


def measure(work: Workload, device: torch.device, dtype: torch.dtype, compiled: bool, seconds: float) -> Measurements:
    inputs = [t.to(device) for t in work.inputs]

    def variant(prepare: Callable[[nn.Module], nn.Module], backend: Backend) -> Variant:
        model = prepare(copy.deepcopy(work.model).to(device))
        optimizer = work.optimizer([p for p in model.parameters() if p.requires_grad])

        def step() -> None:
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                out = model(*inputs)
            # Plain BCE for all: the copula's slow reference would flatter the ratio.
            F.softplus((torch.cat(out, 1) if isinstance(out, tuple) else out).float()).mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return Variant(step, backend, [*inputs, *model.parameters(), *model.buffers()])

    variants = {"fundusfast": variant(work.prepare, "auto"), "eager": variant(lambda model: model, "reference")}
    if compiled:
        variants["compiled"] = variant(torch.compile, "reference")
    variants["fundusfast, low memory"] = variant(lambda model: ff.fuse(model, memory="low"), "auto")
    return compare(variants, device, seconds)
