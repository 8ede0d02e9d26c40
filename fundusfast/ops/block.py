"""A whole ViT block as one op, with a hand-written backward."""

from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fundusfast.ops.adapter import check_adapter
from fundusfast.ops.arguments import autocast_dtype, check_tensor
from fundusfast.ops.backend import current_backend, takes_kernel, takes_reference
from fundusfast.ops.block_autograd import ALL, INPUT, NOTHING, apply
from fundusfast.ops.block_passes import Plan
from fundusfast.ops.dropout import with_masks
from fundusfast.reference import block as reference
from fundusfast.reference.layers import Block


class Stream:
    """Tokens (B, T, D) on their way through blocks. Each block's last addition waits for the next one's norm."""

    def __init__(self, tokens: Tensor, branch: Tensor | None = None) -> None:
        self._tokens, self._branch = tokens, branch

    @property
    def like(self) -> Tensor:
        """A tensor with the tokens' shape, dtype and device."""
        return self._tokens

    def tokens(self) -> Tensor:
        return self._tokens if self._branch is None else self._tokens + self._branch

    def through(self, block: Block, low_memory: bool = False, first_token: bool = False) -> "Stream":
        """With `first_token`, only that token leaves the block. `low_memory` recomputes the block in backward."""
        x, branch = self._tokens, self._branch
        check_tensor("x", x, ("B", "T", block.qkv.weight.shape[1]), block.qkv.weight.device)
        dtype = autocast_dtype(block.qkv.weight)
        if block.adapter is not None:
            block = block._replace(adapter=check_adapter(x, block.adapter))
        unfrozen = any(t is not None and t.requires_grad for t in block.frozen())
        skips = low_memory or first_token
        saves_anyway = skips or dtype != torch.float32  # work, memory or casts, however few the tokens are
        if (
            (current_backend() == "reference" if saves_anyway else takes_reference(x, dtype))
            or x.numel() == 0
            or unfrozen
        ):
            plain = partial(checkpoint, _plain, use_reentrant=False) if low_memory else _plain
            out = plain(self.tokens(), block, dtype)
            return Stream(out[:, :1] if first_token else out)

        for other in (dtype, *(gain.dtype for gain in (block.gain1, block.gain2) if gain is not None)):
            x = x.to(torch.promote_types(x.dtype, other))
        trained = block.trained()
        needed = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, branch, *trained))
        # Keys and values are all that a last block would save, and one product brings them back.
        saves = NOTHING if not needed else INPUT if skips else ALL
        ranks = [layer.lora.a.shape[1] for layer in block.linears() if layer.lora is not None]
        rank = max([0 if block.adapter is None else block.adapter.down_bias.shape[1], *ranks])
        kernel = takes_kernel("vit_block", "Triton", x, rank)
        out = apply(x, branch, block, Plan(dtype, first_token, kernel), saves)
        return Stream(out[0], out[1] if block.gain2 is None else None)


def _plain(x: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    return reference.vit_block(x, with_masks(block, x.shape[:2], kernel=False, first_token=False), dtype)
