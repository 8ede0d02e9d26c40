"""Attention on PyTorch's fused kernels, which a hand-written backward must call by name, or on our CPU kernel.

Tensors are (B, heads, tokens, d), dense along d. With no dropout, the kernels read no seed, so none is saved.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from fundusfast.kernels import extension

aten = torch.ops.aten
FLASH, EFFICIENT, CUDNN = (
    int(b.value) for b in (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION)
)
NONE = 0


def choose(q: Tensor, k: Tensor, v: Tensor) -> int:
    """The kernel that `scaled_dot_product_attention` would run, or NONE."""
    if q.device.type == "cpu":
        return FLASH
    # SDPA would first pad such heads; and it offers a compiler's fake tensors no kernel at all.
    if q.device.type != "cuda" or q.shape[3] % 8 or type(q) is not Tensor:
        return NONE
    with torch.enable_grad():  # some kernels serve a size only if it needs no backward
        choice = torch._fused_sdp_choice(q.detach().requires_grad_(), k, v)
    return choice if choice in (FLASH, EFFICIENT, CUDNN) else NONE


def attend(choice: int, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores.

    On a GPU the latter is a dense (B, heads, queries) from every kernel, as a compiler expects what NONE gives.
    """
    if _takes_ours(q):
        out, sums = _like(q), _like(q[..., 0], torch.float32)
        extension.attend(sums, q, k, v, out)
        return out, sums
    if q.device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu(q, k, v)
    if choice == FLASH:
        out, sums, *_ = aten._scaled_dot_product_flash_attention(q, k, v)
    elif choice == CUDNN:
        out, sums, *_ = aten._scaled_dot_product_cudnn_attention(q, k, v, None, True)
    else:
        out, sums, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, None, True)
    return out, sums.flatten(2)[:, :, : q.shape[2]].contiguous()


def attend_backward(
    choice: int, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, sums: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if _takes_ours(q):
        grads = _like(q), _like(k), _like(v)
        extension.attend(sums, q, k, v, out, grad, *grads)
        return grads
    dense = None, None, q.shape[2], k.shape[2]  # no cumulative lengths; then the longest ones
    seed = q.new_empty((), dtype=torch.int64)
    if q.device.type == "cpu":
        return aten._scaled_dot_product_flash_attention_for_cpu_backward(grad, q, k, v, out, sums, 0.0, False)
    if choice == FLASH:
        state = q.new_empty(2, dtype=torch.uint64)
        backward = aten._scaled_dot_product_flash_attention_backward
        return backward(grad, q, k, v, out, sums, *dense, 0.0, False, state, state[0])
    if choice == CUDNN:
        backward = aten._scaled_dot_product_cudnn_attention_backward
        return backward(grad, q, k, v, out, sums[..., None], seed, seed, None, *dense, 0.0, False)
    sums = F.pad(sums, (0, -q.shape[2] % 32), value=torch.inf)  # as its forward pads them
    backward = aten._scaled_dot_product_efficient_attention_backward
    return backward(grad, q, k, v, None, out, sums, seed, seed, 0.0, [True, True, True, False])[:3]


def _takes_ours(q: Tensor) -> bool:
    """It has the results and layouts of PyTorch's CPU kernel, which therefore stands in for it on fake tensors."""
    real = type(q) is Tensor and q.is_cpu
    return real and q.dtype == torch.bfloat16 and q.shape[3] % 16 == 0 and extension.has_attention()


def _like(heads: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    return heads.new_empty(heads.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)
