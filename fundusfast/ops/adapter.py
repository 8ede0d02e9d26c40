"""The attention projection, its LoRA term, the residual and each eye's adapter as one op."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.errors import require
from fundusfast.ops.arguments import at_least_float32, check_tensor
from fundusfast.ops.backend import current_backend, leaves, takes_kernel
from fundusfast.ops.lora import check_lora, draw_keep, linear_gradients, prepare_linear
from fundusfast.reference import adapter as reference


def lora_proj_adapter(
    x: Tensor,
    residual: Tensor,
    eye: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    down_weight: Tensor,
    down_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    *,
    lora_scale: float = 1.0,
    adapter_scale: float = 0.1,
    dropout: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Returns the residual stream after attention, without and with the adapter's term:

        hidden  = residual + x Wᵀ + b + lora_scale · dropout(x) Aᵀ Bᵀ
        adapted = hidden + adapter_scale · up[eye](relu(down[eye](hidden)))

    A block ends with `adapted + mlp(norm(hidden))`.

    x (B, T, K); residual (B, T, D); eye (B,), integers below E, in any order; weight (D, K);
    lora_a (R, K) and lora_b (D, R), or both None; down_weight (E, W, D); down_bias (E, W);
    up_weight (E, D, W); up_bias (E, D). Dropout applies whenever it is above 0.

    An eye outside 0…E − 1 is an error in PyTorch; the kernel, which cannot raise, gives that image NaN.
    """
    check_tensor("x", x, ("B", "T", "K"), x.device)
    x, weight, bias = prepare_linear(x, weight, bias)
    check_tensor("residual", residual, (*x.shape[:2], weight.shape[0]), x.device)
    residual = residual.to(torch.promote_types(residual.dtype, x.dtype))
    adapter = [down_weight, down_bias, up_weight, up_bias]
    eye = _check_adapter(residual, eye, adapter)

    keep, rank = None, down_weight.shape[1]
    require((lora_a is None) == (lora_b is None), "give both lora_a and lora_b, or neither")
    if lora_a is not None and lora_b is not None:
        check_lora(lora_a, lora_b, (), weight.shape[0], x)
        rank = max(rank, lora_a.shape[0])
        lora_a, lora_b = lora_a[None], lora_b[None]
        keep, lora_scale = draw_keep(x, 1, lora_scale, dropout)

    scales = lora_scale, adapter_scale
    if current_backend() == "reference":
        lora_a, lora_b = (None if p is None else p.to(x.dtype) for p in (lora_a, lora_b))
        adapter = [p.to(residual.dtype) for p in adapter]
        return reference.lora_proj_adapter(x, residual, eye, weight, bias, lora_a, lora_b, keep, adapter, *scales)
    kernel = takes_kernel("lora_proj_adapter", "Triton", residual, rank)
    return _forward(x, weight, bias, lora_a, lora_b, keep, residual, eye, adapter, *scales, kernel)[:2]


def eye_adapter(
    hidden: Tensor,
    eye: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    *,
    scale: float = 0.1,
) -> Tensor:
    """The adapter of `lora_proj_adapter` alone, for where no projection precedes it. Plain PyTorch."""
    check_tensor("hidden", hidden, ("B", "T", "D"), hidden.device)
    adapter = [p.to(hidden.dtype) for p in (down_weight, down_bias, up_weight, up_bias)]
    return reference.eye_adapter(hidden, _check_adapter(hidden, eye, adapter), adapter, scale)


def _check_adapter(stream: Tensor, eye: Tensor, adapter: Sequence[Tensor]) -> Tensor:
    """Returns `eye` as int64."""
    images, _, channels = stream.shape
    check_tensor("eye", eye, (images,), stream.device)
    require(not eye.is_floating_point(), f"eye must hold integers, not {eye.dtype}")
    check_tensor("down_weight", adapter[0], ("eyes", "width", channels), stream.device)
    eyes, width, _ = adapter[0].shape
    require(eyes * width > 0, "down_weight needs at least one eye and a width of at least 1")
    check_tensor("down_bias", adapter[1], (eyes, width), stream.device)
    check_tensor("up_weight", adapter[2], (eyes, channels, width), stream.device)
    check_tensor("up_bias", adapter[3], (eyes, channels), stream.device)
    return eye.long()


@torch.library.custom_op("fundusfast::lora_proj_adapter", mutates_args=())
def _forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    lora_a: Tensor | None,
    lora_b: Tensor | None,
    keep: Tensor | None,
    residual: Tensor,
    eye: Tensor,
    adapter: list[Tensor],
    lora_scale: float,
    adapter_scale: float,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """hidden and adapted, then the thin activations of LoRA and of the adapter."""
    with torch.autocast(x.device.type, enabled=False):
        x, residual = x.contiguous(), residual.contiguous()
        return leaves("adapter", kernel).finish_projection(
            F.linear(x, weight, bias), x, residual, eye, lora_a, lora_b, keep, adapter, lora_scale, adapter_scale
        )


@_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    x, _, _, lora_a, _, _, residual, _, adapter = arguments[:9]
    images, tokens, _ = x.shape
    thin = x.new_empty(1, images * tokens, 0 if lora_a is None else lora_a.shape[1])
    active = x.new_empty(images, tokens, adapter[0].shape[1])
    return residual.new_empty(residual.shape), residual.new_empty(residual.shape), thin, active


@torch.library.custom_op("fundusfast::adapter_backward", mutates_args=())
def _backward(
    d_hidden: Tensor,
    d_adapted: Tensor,
    hidden: Tensor,
    active: Tensor,
    eye: Tensor,
    down_weight: Tensor,
    up_weight: Tensor,
    scale: float,
    kernel: bool,
) -> list[Tensor]:
    """Gradients of the adapter's four tensors and of the residual; then the last in active's dtype, if another."""
    thin_product = leaves("lora", kernel).thin_product
    with torch.autocast(hidden.device.type, enabled=False):
        d_hidden, d_adapted = d_hidden.contiguous(), d_adapted.contiguous()
        d_residual, d_projected, d_down = leaves("adapter", kernel).adapter_backward(
            d_hidden, d_adapted, active, eye, down_weight, up_weight, scale
        )
        # Each image's gradients go to its eye by a one-hot product, which unlike index_add is reproducible.
        dtype = at_least_float32(hidden)
        owner = (eye == torch.arange(len(down_weight), device=eye.device)[:, None]).to(dtype)
        d_down_weight = torch.tensordot(owner, thin_product(d_down, hidden), 1)
        d_down_bias = owner @ d_down.sum(1, dtype=dtype)
        d_up = torch.tensordot(owner, thin_product(active, d_adapted, sums=True), 1)
        d_up_weight = torch.mul(d_up[:, :-1].mT, scale, out=d_up.new_empty(up_weight.shape))
        grads = [d_down_weight, d_down_bias, d_up_weight, d_up[:, -1] * scale, d_residual]
    return grads if d_projected is d_residual else [*grads, d_projected]


@_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    hidden, active, _, down_weight, up_weight = arguments[2:7]
    shapes = down_weight.shape, down_weight.shape[:2], up_weight.shape, up_weight.shape[:2]
    grads = [hidden.new_empty(shape, dtype=at_least_float32(hidden)) for shape in shapes]
    grads.append(hidden.new_empty(hidden.shape))
    return grads if active.dtype == hidden.dtype else [*grads, active.new_empty(hidden.shape)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, lora_a, lora_b, keep, _, eye, adapter, *ctx.options = inputs
    hidden, _, thin, active = output
    # In a block, attention already keeps x and the next norm keeps hidden: only the thin tensors are new.
    ctx.save_for_backward(x, weight, lora_a, lora_b, keep, thin, hidden, active, eye, adapter[0], adapter[2])
    ctx.mark_non_differentiable(thin, active)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_hidden: Tensor | None, d_adapted: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    lora_scale, adapter_scale, kernel = ctx.options
    incoming = [torch.zeros_like(saved[6]) if grad is None else grad for grad in (d_hidden, d_adapted)]
    grads = _backward(*incoming, *saved[6:], adapter_scale, kernel)
    linear = linear_gradients(grads[-1], saved[:6], [0], lora_scale, kernel, ctx.needs_input_grad)
    return *linear, None, grads[4], None, grads[:4], None, None, None


_forward.register_autograd(_differentiate, setup_context=_remember)
