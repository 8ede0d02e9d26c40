"""The attention projection, its LoRA term, the residual and each eye's adapter as one op."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fundusfast.errors import require
from fundusfast.ops.arguments import at_least_float32, check_tensor, split_like
from fundusfast.ops.backend import leaves, takes_kernel, takes_reference
from fundusfast.ops.lora import check_lora, draw_keep, linear_gradients, prepare_linear
from fundusfast.reference import adapter as reference
from fundusfast.reference.layers import Adapter, Linear, Lora
from fundusfast.reference.stream import Joint, Trace
from fundusfast.reference.thin import Product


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
    adapter = check_adapter(residual, Adapter(down_weight, down_bias, up_weight, up_bias, eye, adapter_scale))

    keep, rank = None, down_weight.shape[1]
    require((lora_a is None) == (lora_b is None), "give both lora_a and lora_b, or neither")
    if lora_a is not None and lora_b is not None:
        check_lora(lora_a, lora_b, (), weight.shape[0], x)
        rank = max(rank, lora_a.shape[0])
        lora_a, lora_b = lora_a[None], lora_b[None]
        keep, lora_scale = draw_keep(x, 1, lora_scale, dropout)

    if takes_reference(x, x.dtype):
        proj = Linear(weight, bias, _lora(lora_a, lora_b, keep, lora_scale))
        return reference.lora_proj_adapter(x, residual, proj, adapter)
    options = lora_scale, adapter_scale, takes_kernel("lora_proj_adapter", "Triton", residual, rank)
    return _forward(x, weight, bias, lora_a, lora_b, keep, residual, adapter.eye, list(adapter[:4]), *options)[:2]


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
    adapter = Adapter(down_weight, down_bias, up_weight, up_bias, eye, scale)
    return reference.eye_adapter(hidden, check_adapter(hidden, adapter))


def check_adapter(stream: Tensor, adapter: Adapter) -> Adapter:
    """Returns it with `eye` as int64."""
    images, _, channels = stream.shape
    check_tensor("eye", adapter.eye, (images,), stream.device)
    require(not adapter.eye.is_floating_point(), f"eye must hold integers, not {adapter.eye.dtype}")
    check_tensor("down_weight", adapter.down_weight, ("eyes", "width", channels), stream.device)
    eyes, width, _ = adapter.down_weight.shape
    require(eyes * width > 0, "down_weight needs at least one eye and a width of at least 1")
    check_tensor("down_bias", adapter.down_bias, (eyes, width), stream.device)
    check_tensor("up_weight", adapter.up_weight, (eyes, channels, width), stream.device)
    check_tensor("up_bias", adapter.up_bias, (eyes, channels), stream.device)
    return adapter._replace(eye=adapter.eye.long())


def adapter_products(
    adapter: Adapter | None, d_units: Tensor, trace: Trace, rows: Tensor | None, d_out: Tensor
) -> list[Product]:
    """For the adapter's four tensors. `rows` is its input, which is normalised if the trace has statistics."""
    if adapter is None or trace.active is None or rows is None:
        return []
    eye, eyes = adapter.eye, len(adapter.up_bias)
    down = Product(d_units, rows, eye=eye, eyes=eyes, stats=trace.stats)
    return [down, Product(trace.active, d_out, up=True, scale=adapter.scale, eye=eye, eyes=eyes)]


def _lora(a: Tensor | None, b: Tensor | None, keep: Tensor | None, scale: float) -> Lora | None:
    return None if a is None or b is None else Lora(a, b, keep, scale)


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
    lora = _lora(lora_a, lora_b, keep, lora_scale)
    joint = Joint(x.dtype, lora, adapter=Adapter._make([*adapter, eye, adapter_scale]))
    with torch.autocast(x.device.type, enabled=False):
        x, add_norm = x.contiguous(), leaves("stream", kernel).add_norm
        adapted, hidden, trace = add_norm(residual.contiguous(), F.linear(x, weight, bias), x, joint, False)
    return hidden, adapted, x.new_empty(0) if lora is None else trace.written, trace.active


@_forward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    x, _, _, lora_a, _, _, residual, _, adapter = arguments[:9]
    rows = x.shape[0] * x.shape[1]
    thin = x.new_empty(0 if lora_a is None else (1, rows, lora_a.shape[1]))
    active = x.new_empty(1, rows, adapter[0].shape[1])
    return residual.new_empty(residual.shape), residual.new_empty(residual.shape), thin, active


@torch.library.custom_op("fundusfast::adapter_backward", mutates_args=())
def _backward(
    d_hidden: Tensor,
    d_adapted: Tensor,
    hidden: Tensor,
    active: Tensor,
    eye: Tensor,
    adapter: list[Tensor],
    scale: float,
    kernel: bool,
) -> list[Tensor]:
    """Gradients of the adapter, flat, and of the residual; then the last in active's dtype, if that is another."""
    joint = Joint(active.dtype, adapter=Adapter._make([*adapter, eye, scale]))
    trace, narrower = Trace(None, None, None, active, None), active.dtype != hidden.dtype
    with torch.autocast(hidden.device.type, enabled=False):
        d_adapted, backward = d_adapted.contiguous(), leaves("stream", kernel).add_norm_backward
        d_residual, d_projected, d_units = backward(d_adapted, d_hidden.contiguous(), joint, trace, narrower)
        products = adapter_products(joint.adapter, d_units, trace, hidden.flatten(0, 1), d_adapted.flatten(0, 1))
        flat = leaves("thin", kernel).thin_products(products)
    return [flat, d_residual, d_projected] if narrower else [flat, d_residual]


@_backward.register_fake
def _(*arguments: Any) -> list[Tensor]:
    hidden, active, _, adapter = arguments[2:6]
    flat = hidden.new_empty(sum(t.numel() for t in adapter), dtype=at_least_float32(hidden))
    grads = [flat, hidden.new_empty(hidden.shape)]
    return grads if active.dtype == hidden.dtype else [*grads, active.new_empty(hidden.shape)]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, weight, _, lora_a, lora_b, keep, _, eye, adapter, *ctx.options = inputs
    hidden, _, thin, active = output
    # In a block, attention already keeps x and the next norm keeps hidden: only the thin tensors are new.
    ctx.save_for_backward(x, weight, lora_a, lora_b, keep, thin, hidden, active, eye, *adapter)
    ctx.mark_non_differentiable(thin, active)
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, d_hidden: Tensor | None, d_adapted: Tensor | None, *_: None) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    lora_scale, adapter_scale, kernel = ctx.options
    incoming = [torch.zeros_like(saved[6]) if grad is None else grad for grad in (d_hidden, d_adapted)]
    grads = _backward(*incoming, *saved[6:9], list(saved[9:]), adapter_scale, kernel)
    linear = linear_gradients(grads[-1], saved[:6], [0], lora_scale, kernel, ctx.needs_input_grad)
    return *linear, None, grads[1], None, split_like(grads[0], saved[9:]), None, None, None


_forward.register_autograd(_differentiate, setup_context=_remember)
