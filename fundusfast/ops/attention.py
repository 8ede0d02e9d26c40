"""Attention for a hand-written backward, on packed heads (B, tokens, heads · d)."""

from typing import NamedTuple

from torch import Tensor

from fundusfast.kernels import attention as fused
from fundusfast.reference import attention as reference


class Attended(NamedTuple):
    out: Tensor
    sums: Tensor


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Attended:
    q, k, v = (_split(t, heads) for t in (q, k, v))
    choice = fused.choose(q, k, v)
    out, sums = reference.attend(q, k, v) if choice == fused.NONE else fused.attend(choice, q, k, v)
    return Attended(_pack(out), sums)


def attend_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, heads: int, attended: Attended) -> list[Tensor]:
    """Every kernel saves the same two tensors, so this need not be the one that forward chose."""
    grad, q, k, v, out = (_split(t, heads) for t in (grad, q, k, v, attended.out))
    choice = fused.choose(q, k, v)
    if choice == fused.NONE:
        return [_pack(t) for t in reference.attend_backward(grad, q, k, v)]
    return [_pack(t) for t in fused.attend_backward(choice, grad, q, k, v, out, attended.sums)]


def _split(packed: Tensor, heads: int) -> Tensor:
    return packed.unflatten(2, (heads, -1)).transpose(1, 2)


def _pack(split: Tensor) -> Tensor:
    return split.transpose(1, 2).contiguous().flatten(2)
