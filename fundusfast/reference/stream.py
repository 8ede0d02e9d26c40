"""Leaves for all that happens on the residual stream (B, T, D) between two large products."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.reference.adapter import of_each_image
from fundusfast.reference.layers import Adapter, Lora, Norm
from fundusfast.reference.lora import add_low_rank, extra_columns, masked


class Joint(NamedTuple):
    """What lies between the linear layer that writes to the stream and the one that reads it, in order.

    hidden = stream + gain · (branch + the writer's LoRA term)
    stream = hidden + the adapter's term
    normed = [norm(hidden) | the reader's thin LoRA activations]
    """

    dtype: torch.dtype  # of the products
    writer: Lora | None = None
    gain: Tensor | None = None
    adapter: Adapter | None = None
    norm: Norm | None = None
    reader: Lora | None = None


class Trace(NamedTuple):
    """What a joint's backward needs, over M = B·T rows. A part that the joint lacks leaves None."""

    unit: Tensor | None  # (M, D): hidden at mean 0 and variance 1, which also stands for hidden and its norm
    stats: Tensor | None  # (2, M): hidden's mean and standard deviation
    written: Tensor | None  # (1, M, R): the writer's thin activation
    active: Tensor | None  # (1, M, W): the adapter's
    read: Tensor | None  # (G, M, R): the reader's


def unit_dtype(dtype: torch.dtype) -> torch.dtype:
    """Normalised values lie within √D, so float16 holds them, with three more bits than bfloat16."""
    return torch.float16 if dtype == torch.bfloat16 else dtype


def add_norm(
    stream: Tensor, branch: Tensor | None, source: Tensor | None, joint: Joint, traced: bool
) -> tuple[Tensor, Tensor, Trace]:
    """Returns the new stream; normed (B, T, D + extra columns), or hidden if there is no norm; and the trace.

    `source` (B, T, K) is the writer's input. Given a writer, `branch` may be overwritten. Unless `traced`, the
    trace has no `unit`. With nothing to add, the new stream is the old tensor.
    """
    dtype, writer, gain, adapter, norm, reader = joint
    channels, hidden = stream.shape[2], stream
    unit = stats = written = active = read = None
    if branch is not None:
        if writer is not None and source is not None:
            written = add_low_rank(_rows(branch), _rows(source), writer.a, writer.b, writer.scale, writer.keep)
        hidden = stream + branch if gain is None else torch.addcmul(stream, branch, gain)

    normed = stream = hidden
    if norm is not None:
        exact = torch.promote_types(hidden.dtype, torch.float32)
        unit, mean, inverse = torch.native_layer_norm(hidden.to(exact), [channels], None, None, norm.eps)
        stats = torch.stack([mean.flatten(), inverse.flatten().reciprocal()])
        normed = hidden.new_empty(*hidden.shape[:2], channels + extra_columns(reader), dtype=dtype)
        kept = unit.flatten(0, 1).to(unit_dtype(dtype), copy=True) if traced else None
        normed[..., :channels], unit = torch.addcmul(norm.bias, unit, norm.weight, out=unit), kept
        if reader is not None:
            rows, (groups, rank, _) = _rows(normed)[..., :channels], reader.a.shape
            # With no masks to tell them apart, the groups are one product.
            a = reader.a if reader.keep is not None else reader.a.flatten(0, 1)[None]
            read = add_low_rank(None, rows.expand(len(a), -1, -1), a, None, reader.scale, reader.keep)
            if reader.keep is None:
                read = read[0].unflatten(1, (groups, rank)).transpose(0, 1).contiguous()
            normed[..., channels + groups * rank :] = 0
            thin_part(normed, reader).copy_(read)

    if adapter is not None:
        down_weight, down_bias, up_weight, up_bias = of_each_image(adapter, hidden.dtype)
        units = torch.baddbmm(down_bias[:, None], hidden, down_weight.mT).relu_()
        # The bias rides in the product as the weight of a constant unit, which saves a pass over the stream.
        up = torch.cat([up_weight.mT, up_bias[:, None]], dim=1)
        stream = torch.baddbmm(hidden, F.pad(units, (0, 1), value=1.0), up, alpha=adapter.scale)
        active = _rows(units).to(dtype)
    return stream, normed, Trace(unit, stats, written, active, read)


def add_norm_backward(
    d_stream: Tensor, d_normed: Tensor, joint: Joint, trace: Trace, has_branch: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Gradients of the old stream, of the branch, and of the adapter's units before their ReLU (1, M, W).

    `d_stream` may cover only each image's first tokens, if there is no adapter. Given a writer, the branch's
    gradient has that of the writer's down-projection beside it, as extra columns.
    """
    dtype, writer, gain, adapter, norm, reader = joint
    channels = d_stream.shape[2]
    exact = torch.promote_types(d_stream.dtype, torch.float32)
    total = d_normed[..., :channels].to(exact, memory_format=torch.contiguous_format, copy=True)
    if reader is not None:
        d_thin, a, rows = thin_part(d_normed, reader), reader.a.to(dtype), total.flatten(0, 1)
        if reader.keep is None:
            rows.add_(d_thin.transpose(0, 1).flatten(1) @ a.flatten(0, 1), alpha=reader.scale)
        else:
            for j in range(len(a)):
                rows.add_(masked(d_thin[j] @ a[j], reader.keep, j), alpha=reader.scale)
    if norm is not None and trace.unit is not None and trace.stats is not None:
        unit, std = trace.unit.to(exact).view_as(total), trace.stats[1].view(*total.shape[:2], 1)
        moments, weight = (torch.zeros_like(std), torch.ones_like(std)), norm.weight.to(exact)
        backward = torch.ops.aten.native_layer_norm_backward
        total = backward(total, unit, [channels], *moments, weight, None, [True, False, False])[0].div_(std)
    total[:, : d_stream.shape[1]].add_(d_stream)

    d_units = d_branch = None
    if adapter is not None and trace.active is not None:
        down_weight, _, up_weight, _ = of_each_image(adapter, exact)
        units = (d_stream.to(exact) @ up_weight).mul_(adapter.scale)
        units = units.mul_(trace.active.view_as(units) > 0)
        total.baddbmm_(units, down_weight)
        d_units = _rows(units).to(dtype)

    if has_branch:
        d_branch = total.new_empty(*total.shape[:2], channels + extra_columns(writer), dtype=dtype)
        d_branch[..., :channels] = total if gain is None else total * gain
        if writer is not None:
            rows = _rows(d_branch)
            d_thin = add_low_rank(None, rows[..., :channels], writer.b.mT, None, writer.scale)
            rows[..., channels:] = F.pad(d_thin, (0, extra_columns(writer) - d_thin.shape[2]))
    return total.to(d_stream.dtype), d_branch, d_units


def thin_part(wide: Tensor, lora: Lora) -> Tensor:
    """The extra columns of (B, T, ·), as a view (G, M, R)."""
    groups, rank, _ = lora.a.shape
    extra = wide.flatten(0, 1)[:, -extra_columns(lora) :]
    return extra[:, : groups * rank].unflatten(1, (groups, rank)).transpose(0, 1)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, 1)[None]
