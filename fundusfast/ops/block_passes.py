"""A ViT block's forward and backward over leaf ops: what it saves, recomputes and skips, for every device.

The stream enters and leaves as two terms, `stream` and `branch`, because the next norm adds them for free.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.ops.adapter import adapter_products
from fundusfast.ops.attention import Attended, attend, attend_backward
from fundusfast.ops.backend import leaves
from fundusfast.reference.layers import Block, Linear, Lora
from fundusfast.reference.lora import extra_columns
from fundusfast.reference.stream import Joint, Trace, thin_part
from fundusfast.reference.thin import Product


class Plan(NamedTuple):
    dtype: torch.dtype  # of the products
    first_token: bool  # only each image's first token leaves the block
    kernel: bool  # Triton's leaves, not PyTorch's


class Saved(NamedTuple):
    first: Trace
    attended: Attended
    second: Trace
    q: Tensor | None  # None if it is in `qkv`
    qkv: Tensor
    slope: Tensor
    activated: Tensor | None  # these two only for LoRA on fc2
    written: Tensor | None


class Weights(NamedTuple):
    """Weight and bias in the products' dtype. With LoRA, qkv and fc1 are [W | B]; backward's proj is [W; A]."""

    qkv: list[Tensor]
    proj: list[Tensor]
    fc1: list[Tensor]
    fc2: list[Tensor]


def cast_weights(block: Block, plan: Plan, backward: bool, biases: bool = True) -> Weights:
    """Casts last for one pass over one block. A kept copy would take memory, and miss a write through `.data`."""
    copies: list[tuple[Tensor, Tensor]] = []

    def cast(tensor: Tensor) -> Tensor:
        if tensor.dtype != plan.dtype:
            copies.append((torch.empty_like(tensor, dtype=plan.dtype), tensor))
        return tensor if tensor.dtype == plan.dtype else copies[-1][0]

    def weight(layer: Linear, name: str) -> Tensor:
        lora, rows = layer.lora, len(layer.weight)
        if lora is not None and name in ("qkv", "fc1"):
            return leaves("lora", plan.kernel).widen_weight(layer.weight, lora, plan.dtype)
        if lora is None or name == "fc2" or not (backward and _rides(lora)):
            return cast(layer.weight)
        tall = layer.weight.new_empty(rows + extra_columns(lora), layer.weight.shape[1], dtype=plan.dtype)
        top, middle, padding = tall.tensor_split([rows, rows + lora.a.shape[1]])
        copies.extend([(top, layer.weight), (middle, lora.a[0])])
        padding.zero_()
        return tall

    layers = [(getattr(block, name), name) for name in Weights._fields]
    weights = [[weight(x, name)] + ([cast(x.bias)] if biases and x.bias is not None else []) for x, name in layers]
    if copies:
        torch._foreach_copy_([to for to, _ in copies], [source for _, source in copies])  # one launch
    return Weights(*weights)


def _rides(lora: Lora) -> bool:
    """Whether proj's LoRA is part of backward's main product. A mask applies to LoRA's term alone, so bars that."""
    return lora.keep is None


def _joints(block: Block, dtype: torch.dtype) -> tuple[Joint, Joint]:
    return (
        Joint(dtype, norm=block.norm1, reader=block.qkv.lora),
        Joint(dtype, block.proj.lora, block.gain1, block.adapter, block.norm2, block.fc1.lora),
    )


def begin(x: Tensor, branch: Tensor | None, block: Block, plan: Plan, traced: bool) -> tuple[Tensor, Tensor, Trace]:
    return leaves("stream", plan.kernel).add_norm(x, branch, None, _joints(block, plan.dtype)[0], traced)


def forward(
    stream: Tensor, normed: Tensor, first: Trace, block: Block, weights: Weights, plan: Plan, traced: bool, finish: bool
) -> tuple[Tensor, Tensor | None, Saved | None]:
    """All that follows the first norm. Returns the output's two terms, if it is to `finish`, and what to save."""
    inner = len(weights.qkv[0]) // 3
    if plan.first_token:
        q = F.linear(normed[:, :1], *(t[:inner] for t in weights.qkv))
        qkv, stream = F.linear(normed, *(t[inner:] for t in weights.qkv)), stream[:, :1].contiguous()
    else:
        q, qkv = None, F.linear(normed, *weights.qkv)
    attended = attend(*_heads(q, qkv), block.heads)

    projected = F.linear(attended.out, weights.proj[0][: stream.shape[2]], *weights.proj[1:])
    add_norm = leaves("stream", plan.kernel).add_norm
    stream, normed, second = add_norm(stream, projected, attended.out, _joints(block, plan.dtype)[1], traced)
    attention = (first, attended, second, q, qkv) if traced else None
    del attended, q, qkv, projected  # ahead of the MLP, where memory peaks

    activated = F.linear(normed, *weights.fc1)
    del normed
    slope = leaves("gelu", plan.kernel).gelu_(activated, traced)
    branch, written = F.linear(activated, *weights.fc2) if finish else None, None
    if (lora := block.fc2.lora) is not None:
        out, rows = None if branch is None else _rows(branch)[None], _rows(activated)[None]
        written = leaves("lora", plan.kernel).add_low_rank(out, rows, lora.a, lora.b, lora.scale, lora.keep)
    if branch is not None and block.gain2 is not None:
        stream, branch = torch.addcmul(stream, branch, block.gain2), None
    if attention is None:
        return stream, branch, None
    return stream, branch, Saved(*attention, slope, None if lora is None else activated, written)


def recompute(x: Tensor, block: Block, weights: Weights, plan: Plan) -> Saved:
    """Backward does not need fc2's result, which is a third of the forward pass."""
    saved = forward(*begin(x, None, block, plan, traced=True), block, weights, plan, traced=True, finish=False)[2]
    assert saved is not None
    return saved


def backward(
    d_stream: Tensor,
    d_branch: Tensor | None,
    saved: Saved,
    block: Block,
    weights: Weights,
    plan: Plan,
    needs_input: bool,
    has_branch: bool,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Gradients of the input's two terms, and of what trains, flat and in the order of the block's fields.

    The output's two terms are only ever added, so `d_branch` is `d_stream` in the products' dtype.
    """
    add_norm_backward = leaves("stream", plan.kernel).add_norm_backward
    first, second = _joints(block, plan.dtype)
    channels, d_out = d_stream.shape[2], d_stream if d_branch is None else d_branch
    if d_branch is None:
        assert block.gain2 is not None
        d_branch = torch.mul(d_stream, block.gain2, out=torch.empty_like(d_stream, dtype=plan.dtype))

    d_activated = d_branch @ weights.fc2[0]
    fc2 = _writer_backward(d_activated, d_branch, saved.activated, saved.written, block.fc2.lora, plan)
    leaves("gelu", plan.kernel).gelu_backward_(d_activated, saved.slope)
    d_normed = d_activated @ weights.fc1[0]
    fc1 = _reader_products(d_normed, [d_activated], saved.second, second)
    del d_activated

    lora = block.proj.lora
    rides = lora is not None and _rides(lora)
    joint = second if rides else second._replace(writer=None)
    d_stream, d_projected, d_units = add_norm_backward(d_stream, d_normed, joint, saved.second, True)
    d_attended = d_projected @ weights.proj[0]
    d_thin = thin_part(d_projected, lora) if lora is not None and rides else None
    proj = _writer_backward(
        d_attended, d_projected[..., :channels], saved.attended.out, saved.second.written, lora, plan, d_thin
    )
    adapter = adapter_products(block.adapter, d_units, saved.second, saved.second.unit, _rows(d_out))

    qkv, d_x, d_x_branch = [], None, None
    if needs_input or block.qkv.lora is not None:
        d_heads = attend_backward(d_attended, *_heads(saved.q, saved.qkv), block.heads, saved.attended)
        d_normed = _qkv_backward(d_heads, weights.qkv[0] if needs_input else weights.qkv[0][:, channels:])
        qkv = _reader_products(d_normed, d_heads, saved.first, first)
    if needs_input:
        d_x, d_x_branch, _ = add_norm_backward(d_stream, d_normed, first, saved.first, has_branch)
    products = [*qkv, *proj, *adapter, *fc1, *fc2]
    return d_x, d_x_branch, leaves("thin", plan.kernel).thin_products(products) if products else None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)


def _heads(q: Tensor | None, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    *rest, k, v = qkv.chunk(3 if q is None else 2, dim=2)
    return rest[0] if q is None else q, k, v


def _qkv_backward(d_heads: list[Tensor], weight: Tensor) -> Tensor:
    """[d_q | d_k | d_v] W. Three products move fewer bytes than joining the gradients for one."""
    (d_q, d_k, d_v), (w_q, w_k, w_v) = d_heads, weight.chunk(3)
    total = (_rows(d_k) @ w_k).addmm_(_rows(d_v), w_v).unflatten(0, d_k.shape[:2])
    _rows(total[:, : d_q.shape[1]]).addmm_(_rows(d_q), w_q)
    return total


def _reader_products(d_normed: Tensor, d_pieces: list[Tensor], trace: Trace, joint: Joint) -> list[Product]:
    """For A and B of a layer that reads a norm. `d_pieces` are equal slices of its output's gradient."""
    if (lora := joint.reader) is None or trace.unit is None or trace.read is None:
        return []
    products = [Product(thin_part(d_normed, lora), trace.unit, False, lora.scale, lora.keep, norm=joint.norm)]
    for i, piece in enumerate(d_pieces):
        if (part := i * piece.shape[2] // lora.b.shape[1]) in lora.parts:
            thin = trace.read[lora.parts.index(part)].unflatten(0, d_normed.shape[:2])[:, : piece.shape[1]]
            products.append(Product(_rows(thin)[None], _rows(piece), True))
    return products


def _writer_backward(
    d_x: Tensor,
    grad: Tensor,
    x: Tensor | None,
    thin: Tensor | None,
    lora: Lora | None,
    plan: Plan,
    d_thin: Tensor | None = None,
) -> list[Product]:
    """For A and B of a layer that writes to the stream. Without `d_thin`, this also adds LoRA's share to `d_x`."""
    if lora is None or x is None or thin is None:
        return []
    if d_thin is None:
        add_low_rank = leaves("lora", plan.kernel).add_low_rank
        d_thin = add_low_rank(_rows(d_x)[None], _rows(grad)[None], lora.b.mT, lora.a.mT, lora.scale, None, lora.keep)
    return [Product(d_thin, _rows(x), keep=lora.keep), Product(thin, _rows(grad), True)]
