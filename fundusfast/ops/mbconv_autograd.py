"""The inverted-residual block's passes as one node of autograd: custom ops for compilers, else a plain function."""

from typing import Any

import torch
from torch import Tensor

from fundusfast.ops import mbconv_passes as passes
from fundusfast.ops import records
from fundusfast.ops.arguments import at_least_float32, refuse_second_derivative, split_like
from fundusfast.ops.mbconv_passes import Saved
from fundusfast.ops.records import flatten, places, unflatten
from fundusfast.reference.batch_norm import track
from fundusfast.reference.conv_layers import Gating, MBConv, padded_channels


def apply(x: Tensor, block: MBConv, kernel: bool, low_memory: bool) -> Tensor:
    if not records.is_traced(x):
        layout, tensors, numbers = flatten(_for_backward(block))
        return MBConvBlock.apply(x, (block, layout, numbers, kernel, low_memory), *tensors)
    # A custom op with a gradient may not write to its arguments, so the running statistics are updated here.
    norms = [conv.norm for conv in block.convs()]
    pure = block.with_norms([norm.untracked() if norm.training else norm for norm in norms])
    y, *kept = _forward_op(x, *flatten(pure), kernel, low_memory)
    for i, norm in enumerate(norms):
        measured = x if i == 0 and block.expand is not None else y
        track(norm, kept[i], measured.numel() // measured.shape[3])
    return y


def infer(x: Tensor, block: MBConv, kernel: bool) -> Tensor:
    return _infer_op(x, *flatten(block), kernel) if records.is_traced(x) else _infer(x, block, kernel)


def _for_backward(block: MBConv) -> MBConv:
    """Another forward pass may change the running statistics before this one's backward, which needs none."""
    return block.with_norms([conv.norm.untracked() for conv in block.convs()])


def _infer(x: Tensor, block: MBConv, kernel: bool) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return passes.infer(x.contiguous(), block, kernel)


def _forward(x: Tensor, block: MBConv, kernel: bool, low_memory: bool) -> list[Tensor]:
    """The output, then what is saved."""
    with torch.autocast(x.device.type, enabled=False):
        y, saved = passes.forward(x.contiguous(), block, kernel, low_memory)
    return [y, *flatten(saved)[1]]


def _backward(
    grad: Tensor, x: Tensor, kept: list[Tensor], block: MBConv, kernel: bool, needs_x: bool
) -> tuple[Tensor | None, list[Tensor]]:
    norms = len(block.convs())
    saved = Saved(tuple(kept[:norms]), Gating(*kept[norms : norms + 3]), *(kept[norms + 3 :] or (None, None)))
    with torch.autocast(x.device.type, enabled=False):
        return passes.backward(grad.contiguous(), x.contiguous(), block, saved, kernel, needs_x)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, ctx.layout, tensors, ctx.numbers, ctx.kernel, _ = inputs
    ctx.needs_x, ctx.kept = x.requires_grad, len(output) - 1
    ctx.save_for_backward(x, *output[1:], *tensors)


def _recall(ctx: Any) -> tuple[Tensor, list[Tensor], list[Tensor]]:
    x, *rest = ctx.saved_tensors
    return x, rest[: ctx.kept], rest[ctx.kept :]


class MBConvBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Any, *tensors: Tensor) -> Tensor:
        block, layout, numbers, *options = call
        output = _forward(x, block, *options)
        _remember(ctx, (x, layout, tensors, numbers, *options), output)
        return output[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative()
        x, kept, tensors = _recall(ctx)
        d_x, grads = _backward(grad, x, kept, unflatten(ctx.layout, tensors, ctx.numbers), ctx.kernel, ctx.needs_x)
        return d_x, None, *records.scatter(ctx.layout, tensors, grads)


@torch.library.custom_op("fundusfast::mbconv", mutates_args=())
def _forward_op(
    x: Tensor, layout: str, tensors: list[Tensor], numbers: list[float], kernel: bool, low_memory: bool
) -> list[Tensor]:
    return _forward(x, unflatten(layout, tensors, numbers), kernel, low_memory)


@_forward_op.register_fake
def _(x: Tensor, layout: str, tensors: Any, numbers: Any, kernel: bool, low_memory: bool) -> list[Tensor]:
    block = unflatten(layout, tensors, numbers)
    y, (hidden, channels) = _output(x, block), block.excite.down_weight.shape[:2]
    width = padded_channels if kernel else lambda n: n
    shapes = [(5, width(conv.weight.shape[0])) for conv in block.convs()]
    shapes += [(x.shape[0], n) for n in (channels, hidden, channels)]
    maps = [y.new_empty(*y.shape[:3], width(channels)), torch.empty_like(y)]
    return [y, *(x.new_empty(shape, dtype=at_least_float32(x)) for shape in shapes), *([] if low_memory else maps)]


def _output(x: Tensor, block: MBConv) -> Tensor:
    return x.new_empty(x.shape[0], *map(block.window.outputs, x.shape[1:3]), block.project.weight.shape[0])


@torch.library.custom_op("fundusfast::mbconv_backward", mutates_args=())
def _backward_op(
    grad: Tensor,
    x: Tensor,
    kept: list[Tensor],
    layout: str,
    tensors: list[Tensor],
    numbers: list[float],
    kernel: bool,
    needs_x: bool,
) -> tuple[Tensor, Tensor]:
    d_x, grads = _backward(grad, x, kept, unflatten(layout, tensors, numbers), kernel, needs_x)
    return x.new_empty(0) if d_x is None else d_x, torch.cat([t.flatten() for t in grads])


@_backward_op.register_fake
def _(grad: Tensor, x: Tensor, kept: list[Tensor], *rest: Any) -> tuple[Tensor, Tensor]:
    trained = sum(t.numel() for t in unflatten(*rest[:3]).trained())
    return x.new_empty(x.shape if rest[-1] else 0), x.new_empty(trained, dtype=at_least_float32(x))


def _remember_op(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    _remember(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate_op(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    x, kept, tensors = _recall(ctx)
    d_x, flat = _backward_op(grads[0], x, kept, ctx.layout, tensors, ctx.numbers, ctx.kernel, ctx.needs_x)
    d_tensors = records.scatter(ctx.layout, tensors, split_like(flat, [tensors[i] for i in places(ctx.layout)]))
    return d_x if ctx.needs_x else None, None, d_tensors, None, None, None


_forward_op.register_autograd(_differentiate_op, setup_context=_remember_op)


@torch.library.custom_op("fundusfast::mbconv_folded", mutates_args=())
def _infer_op(x: Tensor, layout: str, tensors: list[Tensor], numbers: list[float], kernel: bool) -> Tensor:
    return _infer(x, unflatten(layout, tensors, numbers), kernel)


_infer_op.register_fake(lambda x, *rest: _output(x, unflatten(*rest[:3])))
