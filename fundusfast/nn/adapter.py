"""OU-CoViT's dual adaptation: LoRA on attention, and an adapter for each eye."""

import copy
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from timm.layers import Attention
from timm.models.vision_transformer import Block
from torch import Tensor, nn

from fundusfast import ops
from fundusfast.errors import require
from fundusfast.nn import block as timm_block
from fundusfast.nn.overrides import is_watched
from fundusfast.nn.recompute import Memory, check_memory
from fundusfast.nn.vit import run_block
from fundusfast.ops.backend import is_exporting
from fundusfast.ops.dropout import check_rate, seeded_lora
from fundusfast.ops.lora import QKV
from fundusfast.reference import layers


class EyeAdapter(nn.Module):
    """x + scale · up(relu(down(x))) on (B, T, dim), with weights for each eye. It starts as the identity."""

    def __init__(self, dim: int, width: int = 1, eyes: int = 2, scale: float = 0.1, **factory: Any) -> None:
        super().__init__()
        require(width >= 1 and eyes >= 1, f"an adapter's width and eyes must be at least 1, not {width}, {eyes}")
        self.scale = scale
        down_weight = torch.empty(eyes, width, dim, **factory).uniform_(-(dim**-0.5), dim**-0.5)
        down_bias = torch.zeros(eyes, width, **factory)
        # A random unit is often negative for every class token, and then never learns. The first starts open.
        down_weight[:, 0], down_bias[:, 0] = 0, 1
        self.down_weight = nn.Parameter(down_weight)
        self.down_bias = nn.Parameter(down_bias)
        self.up_weight = nn.Parameter(torch.zeros(eyes, dim, width, **factory))
        self.up_bias = nn.Parameter(torch.zeros(eyes, dim, **factory))

    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        return self.down_weight, self.down_bias, self.up_weight, self.up_bias

    def forward(self, x: Tensor, eye: Tensor) -> Tensor:
        return ops.eye_adapter(x, eye, *self.tensors(), scale=self.scale)


class LoraPair(nn.Module):
    """A and B of one target, or of a stack of them. B starts at zero."""

    def __init__(self, stack: tuple[int, ...], inputs: int, outputs: int, rank: int, **factory: Any) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.a = nn.Parameter(torch.empty(*stack, rank, inputs, **factory).uniform_(-bound, bound))
        self.b = nn.Parameter(torch.zeros(*stack, outputs, rank, **factory))


class DualAdaptBlock(nn.Module):
    """A timm ViT block, frozen, with LoRA on `targets` (any of q, k, v and o) and an adapter per eye.

    `block(x, eye)` takes tokens (B, T, dim) and each image's eye (B,). It shares the given block's layers
    and starts out computing the same function. The adapter stands beside the MLP ("ffn"), ahead of it
    ("before_ffn"), or nowhere (None). LoRA's scale is `alpha / rank`, 1 by default.
    `memory="low"` keeps only the block's input, and recomputes the rest in backward.
    """

    def __init__(
        self,
        block: nn.Module,
        rank: int = 8,
        targets: Sequence[str] = ("q", "v", "o"),
        *,
        alpha: float | None = None,
        dropout: float = 0.0,
        adapter: Literal["ffn", "before_ffn"] | None = "ffn",
        adapter_width: int = 1,
        adapter_scale: float = 0.1,
        eyes: int = 2,
        memory: Memory = "normal",
    ) -> None:
        super().__init__()
        check_memory(memory)
        base: Any = block
        plain = type(block) is Block and type(base.attn) is Attention and getattr(base.attn, "gate", None) is None
        require(plain, f"block must be timm's plain ViT Block with its plain Attention, not {type(block).__name__}")
        kinds = type(base.attn.qkv), type(base.attn.proj)
        require(kinds == (nn.Linear, nn.Linear), "block's qkv and proj must be nn.Linear; merge any LoRA first")
        require(set(targets) <= {*QKV, "o"}, f"targets must be some of q, k, v and o, not {targets!r}")
        require(rank >= 1, f"rank must be at least 1, not {rank}")
        require(alpha is None or math.isfinite(alpha), f"alpha must be a finite number, not {alpha}")
        check_rate(dropout)
        require(adapter in ("ffn", "before_ffn", None), f"adapter must be ffn, before_ffn or None, not {adapter!r}")

        block.requires_grad_(False)
        self.norm1, self.attn, self.ls1, self.drop_path1 = base.norm1, base.attn, base.ls1, base.drop_path1
        self.norm2, self.mlp, self.ls2, self.drop_path2 = base.norm2, base.mlp, base.ls2, base.drop_path2
        self.qkv_targets = tuple(name for name in QKV if name in targets)
        self.lora_scale = 1.0 if alpha is None else alpha / rank
        self.dropout = dropout
        self.before_ffn = adapter == "before_ffn"
        self.low_memory = memory == "low"

        weight = self.attn.proj.weight
        dim, inner = weight.shape
        # What trains stays in float32 beside half-precision frozen weights, or small updates would round away.
        factory = {"device": weight.device, "dtype": torch.promote_types(weight.dtype, torch.float32)}
        stack = (len(self.qkv_targets),)
        self.lora_qkv = LoraPair(stack, dim, inner, rank, **factory) if self.qkv_targets else None
        self.lora_proj = LoraPair((), inner, dim, rank, **factory) if "o" in targets else None
        self.adapter = EyeAdapter(dim, adapter_width, eyes, adapter_scale, **factory) if adapter else None
        self.training = block.training

    def forward(self, x: Tensor, eye: Tensor) -> Tensor:
        return run_block(self, self._read(x, eye), partial(self._by_layers, eye=eye), x)

    @staticmethod
    def read_unwatched(block: nn.Module, x: Tensor, eye: Tensor) -> layers.Block | None:
        """For `run_blocks`, which does not call a block that it can read."""
        return block._read(x, eye) if type(block) is DualAdaptBlock and not is_watched(block) else None

    @torch.no_grad()
    def merge_lora(self) -> None:
        """Adds LoRA into new copies of the attention weights, and removes it. The given block keeps its own."""
        self.attn = copy.deepcopy(self.attn)
        if (pair := self.lora_qkv) is not None:
            for name, update in zip(self.qkv_targets, pair.b @ pair.a, strict=True):
                self.attn.qkv.weight.chunk(3)[QKV.index(name)].add_(update, alpha=self.lora_scale)
        if (pair := self.lora_proj) is not None:
            self.attn.proj.weight.add_(pair.b @ pair.a, alpha=self.lora_scale)
        self.lora_qkv = self.lora_proj = None

    def _read(self, x: Tensor, eye: Tensor) -> layers.Block | None:
        if self.before_ffn or x.dim() != 3 or is_exporting() or timm_block.obstacle(self):
            return None
        if self.adapter is not None and (type(self.adapter) is not EyeAdapter or is_watched(self.adapter)):
            return None
        options, qkv, proj = (self.lora_scale, self.dropout if self.training else 0.0), None, None
        if (pair := self.lora_qkv) is not None:
            qkv = seeded_lora(pair.a, pair.b, *options, tuple(QKV.index(t) for t in self.qkv_targets))
        if (pair := self.lora_proj) is not None:
            proj = seeded_lora(pair.a[None], pair.b[None], *options)
        adapter = None if self.adapter is None else layers.Adapter(*self.adapter.tensors(), eye, self.adapter.scale)
        return timm_block.read(self, x, qkv, proj, adapter)

    def first_token(self, x: Tensor, eye: Tensor) -> Tensor:
        """The block's result for that token alone, (B, 1, dim), layer by layer."""
        return self._by_layers(x, eye, slice(1))

    def _by_layers(self, x: Tensor, eye: Tensor, kept: slice = slice(None)) -> Tensor:
        dropout = self.dropout if self.training else 0.0
        hidden, adapted = self._project(self._attend(self.norm1(x), dropout, kept), x[:, kept], eye, dropout)
        return adapted + self.drop_path2(self.ls2(self.mlp(self.norm2(adapted if self.before_ffn else hidden))))

    def _attend(self, x: Tensor, dropout: float, kept: slice) -> Tensor:
        attn, lora = self.attn, self.lora_qkv
        if lora is None:
            qkv = attn.qkv(x)
        else:
            weights = attn.qkv.weight, attn.qkv.bias, lora.a, lora.b
            qkv = ops.lora_qkv(x, *weights, self.qkv_targets, scale=self.lora_scale, dropout=dropout)
        # Unbinding before the transpose lets backward stack the three gradients straight into qkv's layout.
        q, k, v = (t.transpose(1, 2) for t in qkv.unflatten(2, (3, attn.num_heads, -1)).unbind(2))
        drop = attn.attn_drop.p if self.training else 0.0
        attended = F.scaled_dot_product_attention(attn.q_norm(q[:, :, kept]), attn.k_norm(k), v, dropout_p=drop)
        return attn.norm(attended.transpose(1, 2).flatten(2))

    def _project(self, x: Tensor, residual: Tensor, eye: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
        proj, lora, adapter = self.attn.proj, self.lora_proj, self.adapter
        # LayerScale, drop-path and dropout stand between the projection and the residual, which the op joins.
        random = self.attn.proj_drop.p > 0 or not isinstance(self.drop_path1, nn.Identity)
        if adapter is not None and isinstance(self.ls1, nn.Identity) and not (random and self.training):
            pair: tuple[Tensor | None, Tensor | None] = (None, None) if lora is None else (lora.a, lora.b)
            options: dict[str, Any] = {
                "lora_scale": self.lora_scale,
                "adapter_scale": adapter.scale,
                "dropout": dropout,
            }
            return ops.lora_proj_adapter(x, residual, eye, proj.weight, proj.bias, *pair, *adapter.tensors(), **options)
        if lora is None:
            x = proj(x)
        else:
            x = ops.lora_linear(x, proj.weight, proj.bias, lora.a, lora.b, scale=self.lora_scale, dropout=dropout)
        hidden = residual + self.drop_path1(self.ls1(self.attn.proj_drop(x)))
        return hidden, hidden if adapter is None else adapter(hidden, eye)
