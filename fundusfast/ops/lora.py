"""Linear layers with LoRA. The main products go to cuBLAS; leaf ops add the low-rank terms in place."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.errors import InputError, require
from fundusfast.ops.arguments import at_least_float32, autocast_dtype, check_tensor, split_like
from fundusfast.ops.backend import leaves, takes_kernel, takes_reference
from fundusfast.ops.dropout import check_rate
from fundusfast.reference import lora as reference
from fundusfast.reference.layers import Linear, Lora
from fundusfast.reference.thin import Product

QKV = ("q", "k", "v")


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """x Wᵀ + b + scale · dropout(x) Aᵀ Bᵀ, for x (..., K), weight (N, K), lora_a (R, K) and lora_b (N, R).

    Dropout applies whenever it is above 0: pass 0 when not training.
    """
    x, weight, bias = prepare_linear(x, weight, bias)
    check_lora(lora_a, lora_b, (), weight.shape[0], x)
    return _dispatch("lora_linear", x, weight, bias, lora_a[None], lora_b[None], [0], scale, dropout)


def lora_qkv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    targets: Sequence[str] = ("q", "v"),
    *,
    scale: float = 1.0,
    dropout: float = 0.0,
) -> Tensor:
    """The packed qkv projection (..., 3N), with a LoRA pair and a dropout mask for each target.

    weight (3N, K); lora_a (targets, R, K); lora_b (targets, N, R). `targets` are in the order q, k, v.
    """
    parts = [i for i, name in enumerate(QKV) if name in targets]
    if not parts or [QKV[i] for i in parts] != list(targets):
        raise InputError(f"targets must be some of {QKV}, in that order, not {targets!r}")
    x, weight, bias = prepare_linear(x, weight, bias)
    require(weight.shape[0] % 3 == 0, "weight must stack q, k and v, so 3 must divide its number of rows")
    check_lora(lora_a, lora_b, (len(parts),), weight.shape[0] // 3, x)
    return _dispatch("lora_qkv", x, weight, bias, lora_a, lora_b, parts, scale, dropout)


def prepare_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """Checks the main product's operands and applies autocast to them."""
    require(x.dim() > 0 and x.is_floating_point(), "x must be floating point, with features along its last axis")
    check_tensor("weight", weight, ("N", x.shape[-1]), x.device)
    check_tensor("bias", bias, (weight.shape[0],), x.device)
    x, weight = x.to(autocast_dtype(x)), weight.to(autocast_dtype(weight))
    require(weight.dtype == x.dtype, f"x is {x.dtype} but weight is {weight.dtype}; cast one, or use autocast")
    return x, weight, None if bias is None else bias.to(x.dtype)


def check_lora(lora_a: Tensor, lora_b: Tensor, groups: tuple[int, ...], columns: int, x: Tensor) -> None:
    check_tensor("lora_a", lora_a, (*groups, "rank", x.shape[-1]), x.device)
    check_tensor("lora_b", lora_b, (*groups, columns, lora_a.shape[-2]), x.device)
    require(lora_a.shape[-2] > 0, "lora_a must have a rank of at least 1")


def draw_keep(x: Tensor, groups: int, scale: float, dropout: float) -> tuple[Tensor | None, float]:
    """A dropout mask per group, and the scale that makes up for it.

    Torch draws the mask, so one seed gives one result on every backend, and under checkpointing.
    """
    check_rate(dropout)
    if dropout == 0:
        return None, scale
    keep = torch.bernoulli(x.new_empty((groups, *x.shape), dtype=torch.bool), 1 - dropout)
    return keep, scale / (1 - dropout)


def _dispatch(
    op: str,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    parts: list[int],
    scale: float,
    dropout: float,
) -> Tensor:
    keep, scale = draw_keep(x, len(parts), scale, dropout)
    if takes_reference(x, x.dtype):
        return reference.lora_linear(x, Linear(weight, bias, Lora(lora_a, lora_b, keep, scale, tuple(parts))))
    kernel = takes_kernel(op, "Triton", x, lora_a.shape[1])
    return _forward(x, weight, bias, lora_a, lora_b, keep, parts, scale, kernel)[0]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1, tensor.shape[-1])


def _mask_rows(keep: Tensor | None) -> Tensor | None:
    return None if keep is None else keep.reshape(len(keep), -1, keep.shape[-1])


def _targets(rows: Tensor, parts: list[int], columns: int) -> Tensor:
    """The parts' columns as one (G, M, N) view. Any subset of q, k and v is evenly spaced."""
    step = parts[1] - parts[0] if len(parts) > 1 else 1
    return rows.unflatten(1, (-1, columns)).transpose(0, 1)[parts[0] : parts[-1] + 1 : step]


@torch.library.custom_op("fundusfast::lora_linear", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor,
    lora_b: Tensor,
    keep: Tensor | None,
    parts: list[int],
    scale: float,
    kernel: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and LoRA's thin activation (G, M, R), which is all that backward needs beside the inputs."""
    with torch.autocast(x.device.type, enabled=False):
        x = x.contiguous()
        out = F.linear(x, weight, bias)
        targets, shared = _targets(_rows(out), parts, lora_b.shape[1]), _rows(x).expand(len(parts), -1, -1)
        thin = leaves("lora", kernel).add_low_rank(targets, shared, lora_a, lora_b, scale, _mask_rows(keep))
    return out.detach(), thin  # F.linear returns a view, which autograd would not let the caller change in place


@_forward.register_fake
def _(x: Tensor, weight: Tensor, bias: Tensor | None, lora_a: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    thin = x.new_empty(lora_a.shape[0], x.numel() // x.shape[-1], lora_a.shape[1])
    return x.new_empty(*x.shape[:-1], weight.shape[0]), thin


@torch.library.custom_op("fundusfast::lora_linear_backward", mutates_args=())
def _backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    keep: Tensor | None,
    thin: Tensor,
    parts: list[int],
    scale: float,
    kernel: bool,
    needs_x: bool,
) -> tuple[Tensor, Tensor]:
    """Gradients of x (empty unless needed), and of A and B, flat."""
    leaf, groups, keep = leaves("lora", kernel), len(parts), _mask_rows(keep)
    with torch.autocast(x.device.type, enabled=False):
        grad = grad.contiguous()
        d_x = grad @ weight if needs_x else x.new_empty(0)
        d_targets = _targets(_rows(grad), parts, lora_b.shape[1])
        # The forward leaf again, with the weights transposed and the mask on its output.
        shared = _rows(d_x).expand(groups, -1, -1) if needs_x else None
        d_thin = leaf.add_low_rank(shared, d_targets, lora_b.mT, lora_a.mT, scale, keep_out=keep)
        for_b = [Product(thin[j, None], d_targets[j], up=True) for j in range(groups)]
        return d_x, leaves("thin", kernel).thin_products([Product(d_thin, _rows(x), keep=keep), *for_b])


@_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    flat = x.new_empty(lora_a.numel() + lora_b.numel(), dtype=at_least_float32(x))
    return x.new_empty(x.shape if rest[-1] else 0), flat


def linear_gradients(
    grad: Tensor, saved: Sequence[Any], parts: list[int], scale: float, kernel: bool, needs: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """Gradients of x, weight, bias, A and B; `needs` is for the first three.

    `saved` is x, weight, lora_a, lora_b, keep and thin. Without LoRA, lora_a is None.
    """
    x, weight, lora_a = saved[:3]
    d_weight = _rows(grad).T @ _rows(x) if needs[1] else None
    d_bias = _rows(grad).sum(0) if needs[2] else None
    if lora_a is None:
        return grad @ weight if needs[0] else None, d_weight, d_bias, None, None
    d_x, flat = _backward(grad, *saved, parts, scale, kernel, needs[0])
    return d_x if needs[0] else None, d_weight, d_bias, *split_like(flat, saved[2:4])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, lora_a, lora_b, keep, *ctx.options = inputs
    ctx.save_for_backward(x, weight, lora_a, lora_b, keep, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return (None,) * 9
    parts, scale, kernel = ctx.options
    grads = linear_gradients(grad, ctx.saved_tensors, parts, scale, kernel, ctx.needs_input_grad)
    return *grads, None, None, None, None


_forward.register_autograd(_differentiate, setup_context=_remember)
