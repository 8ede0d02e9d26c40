"""The block's two passes as one node of autograd: a custom op for compilers, and a plain function otherwise.

A block's tensors travel as a flat list. In the lists that come back, an empty vector stands for None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fundusfast.ops import block_passes as passes
from fundusfast.ops import records
from fundusfast.ops.arguments import at_least_float32, refuse_second_derivative, split_like
from fundusfast.ops.attention import Attended
from fundusfast.ops.block_passes import Plan, Saved
from fundusfast.ops.dropout import with_masks
from fundusfast.ops.records import flatten, unflatten
from fundusfast.reference.layers import Block
from fundusfast.reference.stream import Trace

NOTHING, INPUT, ALL = range(3)  # what forward saves


def apply(x: Tensor, branch: Tensor | None, block: Block, plan: Plan, saves: int) -> Sequence[Tensor]:
    """Starts with the output's two terms."""
    layout, tensors, numbers = flatten(block)
    if records.is_traced(x):
        return _forward_op(x, branch, layout, tensors, numbers, *plan, saves)
    return VitBlock.apply(x, branch, (block, layout, numbers, plan, saves), *tensors)


def _forward(x: Tensor, branch: Tensor | None, block: Block, plan: Plan, saves: int) -> list[Tensor]:
    """The output's two terms, then what is saved."""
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


def _backward(
    d_stream: Tensor,
    d_branch: Tensor | None,
    kept: list[Tensor],
    layout: str,
    tensors: list[Tensor],
    numbers: list[float],
    dtype: torch.dtype,
    first_token: bool,
    kernel: bool,
    saves: int,
    needs_x: bool,
    has_branch: bool,
) -> list[Tensor]:
    """Gradients of x, of the branch, and of all that trains."""
    plan, shape = Plan(dtype, first_token, kernel), _input_shape(d_stream, kept)
    t: list[Any] = [None if tensor.shape == (0,) else tensor for tensor in kept]
    with torch.autocast(d_stream.device.type, enabled=False):
        block = with_masks(unflatten(layout, tensors, numbers), shape[:2], kernel, first_token)
        weights = passes.cast_weights(block, plan, backward=True, biases=saves == INPUT)
        if saves == ALL:
            saved = Saved(Trace(*t[:5]), Attended(*t[5:7]), Trace(*t[7:12]), *t[12:])
        else:
            x = t[0] if t[1] is None else torch.addcmul(t[1][0, :, None], t[0], t[1][1, :, None]).to(d_stream.dtype)
            saved = passes.recompute(x.view(shape), block, weights, plan)
            del x
        d_stream, d_branch = d_stream.contiguous(), None if d_branch is None else d_branch.contiguous()
        grads = passes.backward(d_stream, d_branch, saved, block, weights, plan, needs_x, has_branch)
    return [d_stream.new_empty(0) if grad is None else grad for grad in grads]


def _input_shape(d_stream: Tensor, kept: list[Tensor]) -> tuple[int, int, int]:
    images, _, channels = d_stream.shape
    return images, kept[0].numel() // (images * channels), channels


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, branch, ctx.layout, tensors, ctx.numbers, *ctx.options = inputs
    ctx.needs = x.requires_grad or (branch is not None and branch.requires_grad), branch is not None
    ctx.kept = len(output) - 2
    ctx.save_for_backward(*output[2:], *tensors)
    ctx.mark_non_differentiable(*output[2 if output[1].dim() == 3 else 1 :])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grads: Sequence[Any], backward: Callable[..., list[Tensor]]) -> tuple[Any, Any, list[Any]]:
    """Gradients of x, of the branch, and of each of the block's tensors."""
    if grads[0] is None:
        return None, None, [None] * ctx.layout.count("t")
    saved = list(ctx.saved_tensors)
    kept, tensors = saved[: ctx.kept], saved[ctx.kept :]
    d_x, d_branch, flat = backward(*grads[:2], kept, ctx.layout, tensors, ctx.numbers, *ctx.options, *ctx.needs)
    trained = split_like(flat, [tensors[i] for i in records.places(ctx.layout)])
    d_tensors = records.scatter(ctx.layout, tensors, trained)
    return d_x if ctx.needs[0] else None, d_branch if all(ctx.needs) else None, d_tensors


class VitBlock(torch.autograd.Function):
    """Spares an eager step the custom op's dispatch, which would be a quarter of the host's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor | None, call: Any, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        block, layout, numbers, plan, saves = call
        output = _forward(x, branch, block, plan, saves)
        _remember(ctx, (x, branch, layout, tensors, numbers, *plan, saves), output)
        return output[0], output[1]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        d_x, d_branch, d_tensors = _differentiate(ctx, grads, _backward)
        return d_x, d_branch, None, *d_tensors


@torch.library.custom_op("fundusfast::vit_block", mutates_args=())
def _forward_op(
    x: Tensor,
    branch: Tensor | None,
    layout: str,
    tensors: list[Tensor],
    numbers: list[float],
    dtype: torch.dtype,
    first_token: bool,
    kernel: bool,
    saves: int,
) -> list[Tensor]:
    return _forward(x, branch, unflatten(layout, tensors, numbers), Plan(dtype, first_token, kernel), saves)


@_forward_op.register_fake
def _(x: Tensor, branch: Tensor | None, *rest: Any) -> list[Tensor]:
    """PyTorch's leaves give the shapes of Triton's."""
    dtype, first_token, _, saves = rest[3:]
    return _forward(x, branch, unflatten(*rest[:3]), Plan(dtype, first_token, False), saves)


_backward_op = torch.library.custom_op("fundusfast::vit_block_backward", mutates_args=())(_backward)


@_backward_op.register_fake
def _(d_stream: Tensor, d_branch: Tensor | None, kept: list[Tensor], *rest: Any) -> list[Tensor]:
    shape, dtype, (needs_x, has_branch) = _input_shape(d_stream, kept), rest[3], rest[-2:]
    trained = sum(t.numel() for t in unflatten(*rest[:3]).trained())
    return [
        d_stream.new_empty(shape if needs_x else 0),
        d_stream.new_empty(shape, dtype=dtype) if needs_x and has_branch else d_stream.new_empty(0),
        d_stream.new_empty(trained, dtype=at_least_float32(d_stream) if trained else None),
    ]


def _differentiate_op(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    d_x, d_branch, d_tensors = _differentiate(ctx, grads, _backward_op)
    return d_x, d_branch, None, d_tensors, *[None] * 5


_forward_op.register_autograd(_differentiate_op, setup_context=_remember)
