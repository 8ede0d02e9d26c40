"""A whole ViT block as one op, with a hand-written backward."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from fundusfast.ops import block_passes as passes
from fundusfast.ops.adapter import check_adapter
from fundusfast.ops.arguments import at_least_float32, autocast_dtype, check_tensor, split_like
from fundusfast.ops.attention import Attended
from fundusfast.ops.backend import current_backend, takes_kernel
from fundusfast.ops.block_passes import Plan, Saved
from fundusfast.ops.dropout import with_masks
from fundusfast.ops.records import flatten, unflatten
from fundusfast.reference import block as reference
from fundusfast.reference.layers import Block, Linear
from fundusfast.reference.stream import Trace

NOTHING, INPUT, ALL = range(3)  # what forward saves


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
        if current_backend() == "reference" or x.numel() == 0:
            plain = partial(checkpoint, _plain, use_reentrant=False) if low_memory else _plain
            out = plain(self.tokens(), block, dtype)
            return Stream(out[:, :1] if first_token else out)

        for other in (dtype, *(gain.dtype for gain in (block.gain1, block.gain2) if gain is not None)):
            x = x.to(torch.promote_types(x.dtype, other))
        trained = _trained(block)
        needed = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, branch, *trained))
        # Keys and values are all that a last block would save, and one product brings them back.
        saves = NOTHING if not needed else INPUT if low_memory or first_token else ALL
        ranks = [layer.lora.a.shape[1] for layer in _linears(block) if layer.lora is not None]
        rank = max([0 if block.adapter is None else block.adapter.down_bias.shape[1], *ranks])
        kernel = takes_kernel("vit_block", "Triton", x, rank)
        out = _forward(x, branch, *flatten(block), dtype, first_token, saves, kernel)
        return Stream(out[0], out[1] if block.gain2 is None else None)


def _linears(block: Block) -> tuple[Linear, ...]:
    return block.qkv, block.proj, block.fc1, block.fc2


def _plain(x: Tensor, block: Block, dtype: torch.dtype) -> Tensor:
    return reference.vit_block(x, with_masks(block, x.shape[:2], kernel=False, first_token=False), dtype)


def _input_shape(d_stream: Tensor, kept: list[Tensor]) -> tuple[int, int, int]:
    images, _, channels = d_stream.shape
    return images, kept[0].numel() // (images * channels), channels


def _trained(block: Block) -> list[Tensor]:
    qkv, proj, fc1, fc2 = ([] if layer.lora is None else [layer.lora.a, layer.lora.b] for layer in _linears(block))
    return [*qkv, *proj, *([] if block.adapter is None else block.adapter[:4]), *fc1, *fc2]


@torch.library.custom_op("fundusfast::vit_block", mutates_args=())
def _forward(
    x: Tensor,
    branch: Tensor | None,
    layout: str,
    tensors: list[Tensor],
    numbers: list[float],
    dtype: torch.dtype,
    first_token: bool,
    saves: int,
    kernel: bool,
) -> list[Tensor]:
    """The output's two terms, then what is saved. An empty vector stands for None."""
    return _run(x, branch, unflatten(layout, tensors, numbers), Plan(dtype, first_token, kernel), saves)


@_forward.register_fake
def _(x: Tensor, branch: Tensor | None, *rest: Any) -> list[Tensor]:
    """PyTorch's leaves give the shapes of Triton's."""
    dtype, first_token, saves, _ = rest[3:]
    return _run(x, branch, unflatten(*rest[:3]), Plan(dtype, first_token, False), saves)


def _run(x: Tensor, branch: Tensor | None, block: Block, plan: Plan, saves: int) -> list[Tensor]:
    narrow = saves == INPUT and x.dtype != plan.dtype  # then the normalised rows are the smaller form of the input
    with torch.autocast(x.device.type, enabled=False):
        block = with_masks(block, x.shape[:2], plan.kernel, plan.first_token)
        weights = passes.cast_weights(block, plan, backward=False)
        stream, normed, first = passes.begin(x.contiguous(), branch, block, plan, traced=saves == ALL or narrow)
        kept: list[Any] = [first.unit, first.stats] if narrow else [stream.clone(), None] if saves == INPUT else []
        stream, branch, saved = passes.forward(stream, normed, first, block, weights, plan, saves == ALL, finish=True)
    if saved is not None:
        kept = [*saved.first, *saved.attended, *saved.second, *saved[3:]]
    return [x.new_empty(0) if t is None else t for t in (stream, branch, *kept)]


@torch.library.custom_op("fundusfast::vit_block_backward", mutates_args=())
def _backward(
    d_stream: Tensor,
    d_branch: Tensor | None,
    kept: list[Tensor],
    layout: str,
    tensors: list[Tensor],
    numbers: list[float],
    dtype: torch.dtype,
    first_token: bool,
    saves: int,
    kernel: bool,
    needs_x: bool,
    has_branch: bool,
) -> list[Tensor]:
    """Gradients of x, of the branch, and of all that trains."""
    block, plan = unflatten(layout, tensors, numbers), Plan(dtype, first_token, kernel)
    t: list[Any] = [None if tensor.shape == (0,) else tensor for tensor in kept]
    with torch.autocast(d_stream.device.type, enabled=False):
        block = with_masks(block, _input_shape(d_stream, kept)[:2], kernel, first_token)
        weights = passes.cast_weights(block, plan, backward=True, biases=saves == INPUT)
        if saves == ALL:
            saved = Saved(Trace(*t[:5]), Attended(*t[5:8]), Trace(*t[8:13]), *t[13:])
        else:
            x = t[0] if t[1] is None else torch.addcmul(t[1][0, :, None], t[0], t[1][1, :, None]).to(d_stream.dtype)
            saved = passes.recompute(x.view(_input_shape(d_stream, kept)), block, weights, plan)
            del x
        d_stream, d_branch = d_stream.contiguous(), None if d_branch is None else d_branch.contiguous()
        grads = passes.backward(d_stream, d_branch, saved, block, weights, plan, needs_x, has_branch)
    return [d_stream.new_empty(0) if grad is None else grad for grad in grads]


@_backward.register_fake
def _(d_stream: Tensor, d_branch: Tensor | None, kept: list[Tensor], *rest: Any) -> list[Tensor]:
    shape, dtype, (needs_x, has_branch) = _input_shape(d_stream, kept), rest[3], rest[-2:]
    trained = sum(t.numel() for t in _trained(unflatten(*rest[:3])))
    return [
        d_stream.new_empty(shape if needs_x else 0),
        d_stream.new_empty(shape, dtype=dtype) if needs_x and has_branch else d_stream.new_empty(0),
        d_stream.new_empty(trained, dtype=at_least_float32(d_stream) if trained else None),
    ]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, branch, ctx.layout, tensors, ctx.numbers, *ctx.options = inputs
    ctx.needs = x.requires_grad or (branch is not None and branch.requires_grad), branch is not None
    ctx.kept = len(output) - 2
    ctx.save_for_backward(*output[2:], *tensors)
    ctx.mark_non_differentiable(*output[2 if output[1].dim() == 3 else 1 :])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    if grads[0] is None:
        return None, None, None, [None] * ctx.layout.count("t"), *[None] * 5
    saved = ctx.saved_tensors
    kept, tensors = list(saved[: ctx.kept]), list(saved[ctx.kept :])
    d_x, d_branch, flat = _backward(*grads[:2], kept, ctx.layout, tensors, ctx.numbers, *ctx.options, *ctx.needs)
    places: Any = _trained(unflatten(ctx.layout, range(len(tensors)), ctx.numbers))
    by_place = dict(zip(places, split_like(flat, [tensors[i] for i in places]), strict=True))
    d_inputs = d_x if ctx.needs[0] else None, d_branch if all(ctx.needs) else None
    return *d_inputs, None, [by_place.get(i) for i in range(len(tensors))], *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_remember)
