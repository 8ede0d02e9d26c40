"""Whole training steps (forward, loss, backward, optimiser), ours beside stock PyTorch."""

import importlib.util
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fundusfast.diagnostics.timing import Measurements, Variant, compare
from fundusfast.models import CdCL, OUCoViT
from fundusfast.nn import GraphedStep, fuse
from fundusfast.nn.recompute import Memory

# Each variant's name says whose model it is, and what is done to it.
OURS, OURS_LOW, OURS_GRAPH = "fundusfast", "fundusfast, low memory", "fundusfast, CUDA graph"
VARIANTS = (
    *(OURS, "eager", "compiled"),
    *(OURS_LOW, "eager, low memory", "compiled, low memory"),
    *(OURS_GRAPH, "compiled, CUDA graph"),
)


@dataclass(frozen=True)
class Sizes:
    vit: str = "vit_base_patch16_224"
    patients: int = 32
    side: int = 224
    rank: int = 8
    dropout: float = 0.0
    cnn: str = "efficientnet_b3_pruned"
    images: tuple[int, ...] = (8, 3, 512, 650)

    def __str__(self) -> str:
        dropout = f", dropout {self.dropout}" if self.dropout else ""
        return f"{self.vit}, {2 * self.patients} images of {self.side} px, rank {self.rank}{dropout}"


SIZES = {
    "paper": Sizes(),
    "small": Sizes("vit_small_patch16_224", 4, cnn="efficientnet_b0", images=(8, 3, 256, 256)),
    "tiny": Sizes("test_vit", 1, 160, cnn="test_efficientnet", images=(2, 3, 64, 96)),
}


@dataclass(frozen=True)
class Workload:
    title: str
    ours: Callable[[Memory], nn.Module]
    stock: Callable[[Memory], nn.Module]  # it runs on the reference backend; "low" is gradient checkpointing
    images: Callable[[], Tensor]
    optimizer: Callable[..., torch.optim.Optimizer] | None


class _BothEyes(nn.Module):
    def __init__(self, sizes: Sizes, memory: Memory) -> None:
        super().__init__()
        options: dict[str, Any] = {"lora_dropout": sizes.dropout, "image_size": sizes.side}
        self.model = OUCoViT(sizes.vit, sizes.rank, pretrained=False, memory=memory, **options)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self.model(*images.chunk(2)), 1)


def has_peft() -> bool:
    return importlib.util.find_spec("peft") is not None


def _with_peft(sizes: Sizes, memory: Memory) -> nn.Module:
    """One LoRA pair on the packed qkv and no eye adapters: a little less work than OUCoViT does."""
    import peft

    vit = timm.create_model(sizes.vit, num_classes=2, img_size=sizes.side)
    vit.set_grad_checkpointing(memory == "low")
    targets = {"target_modules": r".*attn\.(qkv|proj)", "modules_to_save": ["head"]}
    return peft.get_peft_model(vit, peft.LoraConfig(r=sizes.rank, lora_dropout=sizes.dropout, **targets))


def _vit(title: str, ours: Callable[..., nn.Module], stock: Callable[..., nn.Module], sizes: Sizes) -> Workload:
    images = partial(torch.randn, 2 * sizes.patients, 3, sizes.side, sizes.side)
    return Workload(f"{title}: {sizes}", ours, stock, images, partial(torch.optim.Adam, lr=1e-4, fused=True))


def oucovit(sizes: Sizes) -> Workload:
    stock, name = (_with_peft, "timm + PEFT") if has_peft() else (_BothEyes, "its reference, as PEFT is missing")
    return _vit(f"OUCoViT against {name}", partial(_BothEyes, sizes), partial(stock, sizes), sizes)


def fused_vit(sizes: Sizes) -> Workload:
    stock = partial(_with_peft, sizes)
    return _vit("fuse() on timm + PEFT", lambda memory: fuse(stock("normal"), memory), stock, sizes)


def inference(sizes: Sizes) -> Workload:
    """Forward alone, with LoRA merged on both sides."""

    def ours(memory: Memory) -> nn.Module:
        both = _BothEyes(sizes, memory)
        both.model = both.model.merged()
        return both

    def stock(_: Memory) -> nn.Module:
        return timm.create_model(sizes.vit, num_classes=2, img_size=sizes.side).eval().requires_grad_(False)

    return replace(_vit("OUCoViT.merged() against timm, forward only", ours, stock, sizes), optimizer=None)


def cdcl(sizes: Sizes) -> Workload:
    def model(memory: Memory) -> nn.Module:
        return CdCL(sizes.cnn, 3, pretrained=False, memory=memory)

    def images() -> Tensor:
        return torch.randn(sizes.images).contiguous(memory_format=torch.channels_last)

    optimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.95, weight_decay=1e-4, fused=True)
    return Workload(f"CdCL: {sizes.cnn}, {sizes.images}", model, model, images, optimizer)


def fused_cnn(sizes: Sizes) -> Workload:
    def stock(memory: Memory) -> nn.Module:
        cnn = timm.create_model(sizes.cnn, num_classes=3, drop_path_rate=0.2).train()
        cnn.set_grad_checkpointing(memory == "low")
        return cnn

    title = f"fuse() on timm: {sizes.cnn}, {sizes.images}"
    return replace(cdcl(sizes), title=title, ours=lambda memory: fuse(stock("normal"), memory), stock=stock)


def cdcl_inference(sizes: Sizes) -> Workload:
    def model(memory: Memory) -> nn.Module:
        return CdCL(sizes.cnn, 3, pretrained=False).eval().requires_grad_(False)

    title = f"CdCL, forward only: {sizes.cnn}, {sizes.images}"
    return replace(cdcl(sizes), title=title, ours=model, stock=model, optimizer=None)


WORKLOADS = {"oucovit": oucovit, "fuse": fused_vit, "inference": inference}
WORKLOADS |= {"cdcl": cdcl, "fuse-cnn": fused_cnn, "cdcl-inference": cdcl_inference}


def model_for(work: Workload, name: str) -> nn.Module:
    return (work.ours if name.startswith(OURS) else work.stock)("low" if "low memory" in name else "normal")


def variant(work: Workload, name: str, model: nn.Module, images: Tensor, dtype: torch.dtype) -> Variant:
    forward: Any = torch.compile(model) if name.startswith("compiled") else model
    forward = torch.autocast(images.device.type, dtype, enabled=dtype != torch.float32)(forward.__call__)
    step: Callable[..., Tensor] = forward
    graphed = "CUDA graph" in name
    held = [images, *model.parameters(), *model.buffers()]
    if work.optimizer is not None:
        optimizer = work.optimizer([p for p in model.parameters() if p.requires_grad])
        optimizer.param_groups[0]["capturable"] = graphed
        optimizer.register_step_post_hook(partial(_hold_state, held, len(held)))
        step = partial(
            _train, forward, optimizer, torch.amp.GradScaler(images.device.type, enabled=dtype == torch.float16)
        )
    backend: Any = "auto" if name.startswith(OURS) else "reference"
    return Variant(partial(GraphedStep(step) if graphed else step, images), backend, held)


def _hold_state(held: list[Tensor], before: int, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if len(held) == before:  # the first step makes it
        held.extend(t for state in optimizer.state.values() for t in state.values() if isinstance(t, Tensor))


def _train(forward: Any, optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler, images: Tensor) -> Tensor:
    loss = F.softplus(forward(images).float()).mean()  # plain BCE: the copula's slow reference would flatter the ratio
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    return loss


def usual_variants(compiled: bool, graphs: bool = False) -> list[str]:
    """Graphs are measured apart, because a failed capture can leave CUDA unusable."""
    graphed = [OURS_GRAPH, "compiled, CUDA graph"]
    names = [OURS, "eager", *(graphed if graphs else ["compiled", OURS_LOW, "eager, low memory"])]
    return [name for name in names if compiled or "compiled" not in name]


def measure(
    work: Workload, names: Collection[str], device: torch.device, dtype: torch.dtype, seconds: float
) -> Measurements:
    torch.compiler.reset()
    images = work.images().to(device)
    variants = {name: variant(work, name, model_for(work, name).to(device), images, dtype) for name in names}
    return compare(variants, device, seconds)
