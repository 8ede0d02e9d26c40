"""OU-CoViT: a frozen ViT with LoRA and per-eye adapters that scores both eyes."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, cast, get_args

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor, nn

from fundusfast.errors import InputError, require
from fundusfast.models.backbone import create_backbone
from fundusfast.models.both_eyes import BothEyes
from fundusfast.nn import DualAdaptBlock, EyeAdapter
from fundusfast.nn.overrides import is_watched
from fundusfast.nn.recompute import Memory, check_memory
from fundusfast.nn.vit import embed, needs_only_first_token, run_blocks
from fundusfast.ops.backend import is_exporting

AdapterPosition = Literal["ffn", "before_ffn", "after_embedding", "before_fc"]


class OUCoViT(BothEyes):
    """`model(left, right)` gives `mean` and `logit`, each (patients, 2 × labels): left eye, then right.

    `backbone` is a timm ViT or its name. A module is frozen and shared, not copied, and still runs on its own.
    `adapter` is one of the paper's four positions, or None for LoRA alone. A name goes to `create_backbone`, with
    `image_size`, `weights` and `backbone_options`. The head works on standardised labels; after `set_label_scale`,
    `mean` is in the labels' units.
    """

    def __init__(
        self,
        backbone: str | nn.Module = "vit_base_patch16_224.augreg_in21k",
        rank: int = 8,
        targets: Sequence[str] = ("q", "v", "o"),
        pretrained: bool = True,
        memory: Memory = "normal",
        *,
        num_continuous: int = 1,
        num_binary: int = 1,
        alpha: float | None = None,
        lora_dropout: float = 0.0,
        adapter: AdapterPosition | None = "ffn",
        adapter_width: int = 1,
        adapter_scale: float = 0.1,
        image_size: int | Sequence[int] | None = None,
        weights: str | Path | None = None,
        backbone_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        check_memory(memory)
        positions = get_args(AdapterPosition)
        require(adapter is None or adapter in positions, f"adapter must be None or in {positions}, not {adapter!r}")
        if isinstance(backbone, str):
            size = {} if image_size is None else {"img_size": image_size}
            backbone = create_backbone(backbone, pretrained, weights, **{**(backbone_options or {}), **size})
        else:
            for name, value in {
                "image_size": image_size,
                "weights": weights,
                "backbone_options": backbone_options,
            }.items():
                require(value is None, f"{name} applies to a backbone given by name; a module has its own")
        if not isinstance(backbone, VisionTransformer):
            raise InputError(f"backbone must be a timm VisionTransformer, not {type(backbone).__name__}")

        vit: Any = backbone.requires_grad_(False)
        options: dict[str, Any] = {"adapter_width": adapter_width, "adapter_scale": adapter_scale, "memory": memory}
        options["adapter"] = adapter if adapter in ("ffn", "before_ffn") else None
        self.backbone = _without_blocks(vit)
        self.blocks = nn.ModuleList(
            DualAdaptBlock(block, rank, targets, alpha=alpha, dropout=lora_dropout, **options) for block in vit.blocks
        )
        weight = vit.patch_embed.proj.weight
        factory = {"device": weight.device, "dtype": torch.promote_types(weight.dtype, torch.float32)}
        adapter_options = vit.num_features, adapter_width, 2, adapter_scale
        self.embedding_adapter = EyeAdapter(*adapter_options, **factory) if adapter == "after_embedding" else None
        self.head_adapter = EyeAdapter(*adapter_options, **factory) if adapter == "before_fc" else None
        self._add_head(vit.num_features, num_continuous, num_binary, **factory)

    def forward_features(self, images: Tensor, eye: Tensor) -> Tensor:
        """Tokens after the final norm, as timm's `forward_features` gives them."""
        return self._tokens(images, eye, first_token=False)

    def merged(self, inplace: bool = False) -> "OUCoViT":
        """A frozen copy for inference, or with `inplace` the model itself, in eval mode, with LoRA in the weights."""
        model = (self if inplace else copy.deepcopy(self)).eval().requires_grad_(False)
        for block in model.blocks:
            cast(DualAdaptBlock, block).merge_lora()
        return model

    def _pooled(self, images: Tensor, eye: Tensor) -> Tensor:
        own = type(self).forward_features is OUCoViT.forward_features and "forward_features" not in self.__dict__
        if own and needs_only_first_token(self.backbone):
            tokens = self._tokens(images, eye, first_token=True)
        else:
            tokens = self.forward_features(images, eye)
        return self.backbone.forward_head(tokens, pre_logits=True)

    def _tokens(self, images: Tensor, eye: Tensor, first_token: bool) -> Tensor:
        x = embed(self.backbone, images)
        if self.embedding_adapter is not None:
            x = self.embedding_adapter(x, eye)
        blocks: list[Any] = list(self.blocks)
        if first_token and is_exporting() and type(blocks[-1]) is DualAdaptBlock and not is_watched(blocks[-1]):
            x = blocks[-1].first_token(run_blocks(blocks[:-1], DualAdaptBlock.read_unwatched, x, eye), eye)
        else:
            x = run_blocks(blocks, DualAdaptBlock.read_unwatched, x, eye, first_token=first_token)
        return self.backbone.norm(x)


def _without_blocks(vit: Any) -> Any:
    """The ViT's stem, final norm and pooling, sharing its layers and leaving it whole."""
    shell = copy.copy(vit)
    shell._modules = {**vit._modules, "blocks": nn.Sequential(), "head": nn.Identity()}
    return shell
