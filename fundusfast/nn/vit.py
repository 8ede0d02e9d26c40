"""Running a ViT's blocks through the fused op, and putting that into a timm model."""

from collections.abc import Callable, Sequence
from typing import Any

from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from fundusfast.nn import block as timm_block
from fundusfast.nn.overrides import is_watched, override_forward, override_of
from fundusfast.nn.recompute import recomputed
from fundusfast.ops.backend import is_exporting
from fundusfast.ops.block import Stream
from fundusfast.reference import layers


def run_blocks(
    blocks: Sequence[Any], read: Callable[..., layers.Block | None], x: Tensor, *args: Tensor, first_token: bool = False
) -> Tensor:
    """`block(x, *args)` for each block in turn. With `first_token`, the result may hold that token alone.

    `read(block, x, *args)` gives a block's record, or None for one that must be called as it is.
    """
    stream = Stream(x)
    for done, block in enumerate(blocks, 1):
        record = read(block, stream.like, *args)
        if record is None:
            stream = Stream(block(stream.tokens(), *args))
        else:
            stream = stream.through(record, block.low_memory, first_token and done == len(blocks))
    return stream.tokens()


def run_block(block: Any, record: layers.Block | None, by_layers: Callable[..., Tensor], x: Tensor) -> Tensor:
    """One block on its own: the op if there is a record, and else `by_layers(x)`."""
    if record is not None:
        return Stream(x).through(record, block.low_memory).tokens()
    return recomputed(block, by_layers, x) if block.low_memory and not is_exporting() else by_layers(x)


def embed(vit: Any, images: Tensor) -> Tensor:
    return vit.norm_pre(vit.patch_drop(vit._pos_embed(vit.patch_embed(images))))


def needs_only_first_token(vit: Any) -> bool:
    rowwise = nn.Identity, *timm_block.NORMS
    return vit.global_pool == "token" and vit.attn_pool is None and type(vit.norm) in rowwise and _is_plain(vit)


def fuse_blocks(model: nn.Module) -> dict[str, str | None]:
    """Overrides every plain timm block, and what runs them. Returns each block's name, and any reason to leave it."""
    found = {}
    for name, module in model.named_modules():
        block: Any = module
        if type(module) is Block and override_of(module) in (None, _block_forward):
            override_forward(module, _block_forward)
            block.low_memory = False
            found[name] = timm_block.obstacle(block, training=True)
        elif type(module) is Block:
            found[name] = "it has a forward of its own"
        elif override_of(module) is not None:
            continue
        elif type(module) is nn.Sequential and any(type(child) is Block for child in module):
            override_forward(module, _blocks_forward)
        elif isinstance(module, VisionTransformer) and type(module).forward is VisionTransformer.forward:
            override_forward(module, _vit_forward)
    return found


def _is_plain(vit: Any) -> bool:
    """Nothing of the user's stands between the blocks and the head, where it would see the other tokens."""
    same = all(
        getattr(type(vit), name) is getattr(VisionTransformer, name) and name not in vit.__dict__
        for name in ("forward_features", "forward_head", "pool")
    )
    return same and not is_watched(vit.norm)


def _read(block: Any, x: Tensor) -> layers.Block | None:
    return None if is_exporting() or timm_block.obstacle(block) else timm_block.read(block, x)


def _read_unwatched(block: Any, x: Tensor) -> layers.Block | None:
    ours = override_of(block) is _block_forward and not is_watched(block, _block_forward)
    return _read(block, x) if ours else None


def _block_forward(block: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    def by_layers(x: Tensor) -> Tensor:
        return Block.forward(block, x, *args, **kwargs)

    masked = any(value is not None and value is not False for value in (*args, *kwargs.values()))
    return run_block(block, None if masked else _read(block, x), by_layers, x)


def _blocks_forward(blocks: nn.Sequential, x: Tensor) -> Tensor:
    return run_blocks(list(blocks), _read_unwatched, x)


def _vit_forward(vit: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    ours = override_of(vit.blocks) is _blocks_forward and not is_watched(vit.blocks, _blocks_forward)
    if args or kwargs or vit.grad_checkpointing or not (ours and needs_only_first_token(vit)):
        return VisionTransformer.forward(vit, x, *args, **kwargs)
    return vit.forward_head(vit.norm(run_blocks(list(vit.blocks), _read_unwatched, embed(vit, x), first_token=True)))
