"""The attention leaves: ours for CPUs, PyTorch's fused kernels by name, and the plain fallback."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fundusfast.diagnostics.accuracy import relative_error
from fundusfast.kernels import attention as fused
from fundusfast.kernels import extension
from fundusfast.ops.attention import attend, attend_backward
from tests.helpers import DEVICE

needs_ours = pytest.mark.skipif(not extension.has_attention(), reason="needs AVX-512 BF16")


def draw(queries, keys, d, device="cpu", dtype=torch.bfloat16, spread=1.0):
    """The gradient, q, k and v, for 5 images of 3 heads. Keys and values are slices, as in a block."""
    generator = torch.Generator().manual_seed(0)
    grad, q, kv = (torch.randn(5, n, 3 * w, generator=generator) for n, w in [(queries, d)] * 2 + [(keys, 2 * d)])
    return grad.to(device, dtype), (spread * q).to(device, dtype), *(kv + 1).to(device, dtype).chunk(2, 2)


def ours(grad, *qkv):
    attended = attend(*qkv, 3)
    return attended.out, *attend_backward(grad, *qkv, 3, attended)


def stock(grad, *qkv):
    qkv = [t.detach().requires_grad_() for t in qkv]
    out = F.scaled_dot_product_attention(*(t.unflatten(2, (3, -1)).transpose(1, 2) for t in qkv))
    out = out.transpose(1, 2).flatten(2)
    return out.detach(), *torch.autograd.grad(out, qkv, grad)


def assert_accurate(inputs):
    with sdpa_kernel(SDPBackend.MATH):
        exact = stock(*(t.double() for t in inputs))
    for mine, theirs, true in zip(ours(*inputs), stock(*inputs), exact, strict=True):
        assert relative_error(mine, true) <= max(2 * relative_error(theirs, true), torch.finfo(mine.dtype).eps / 2)


@needs_ours
@given(st.integers(1, 110), st.integers(2, 110), st.sampled_from([16, 32, 48, 64, 80]), st.sampled_from([0.3, 1, 8]))
@example(197, 197, 64, 1)
@example(1, 1370, 64, 1)
def test_cpu_kernel_on_any_shape(queries, keys, d, spread):
    assert_accurate(draw(queries, keys, d, spread=spread))


@needs_ours
def test_cpu_kernel_is_the_same_on_any_number_of_threads():
    threads, found = torch.get_num_threads(), []
    for count in (1, 3, threads):
        torch.set_num_threads(count)
        found.append(ours(*draw(50, 50, 16)))
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)


@needs_ours
def test_cpu_kernel_keeps_a_nan_in_its_own_head():
    inputs = draw(7, 21, 16)
    inputs[2][1, 20, 0] = torch.nan
    for result in ours(*inputs):
        assert result[1, :, :16].isnan().all()
        assert result.isnan().sum() == result[1, :, :16].numel()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fallback(monkeypatch, dtype):
    monkeypatch.setattr(fused, "choose", lambda *_: fused.NONE)
    assert_accurate(draw(19, 23, 11, DEVICE, dtype))


@pytest.mark.parametrize("choice", [fused.FLASH, fused.EFFICIENT, fused.CUDNN])
def test_each_gpu_kernel_accepts_our_arguments(monkeypatch, choice):
    monkeypatch.setattr(fused, "choose", lambda *_: choice)
    inputs = draw(1, 23, 64, "meta")
    assert [t.shape for t in ours(*inputs)] == [t.shape for t in inputs]


@pytest.mark.parametrize("choice", [fused.FLASH, fused.EFFICIENT, fused.CUDNN])
def test_each_gpu_kernel_saves_what_a_compiler_expects_and_gets_back_what_it_gave(monkeypatch, choice):
    calls = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, arguments=(), options=None):
            found = op(*arguments, **options or {})
            if "attention" in op.__name__:
                calls.append([t for t in (*arguments, *found) if torch.is_tensor(t) and t.dtype == torch.float32])
            return found

    def saved(choice):
        monkeypatch.setattr(fused, "choose", lambda *_: choice)
        return [(t.shape, t.stride(), t.dtype) for t in attend(*inputs[1:], 3)]

    inputs = draw(19, 23, 64, "meta")
    assert saved(fused.NONE) == saved(choice)
    with Recording():
        ours(*inputs)
    (given,), (returned,) = calls
    assert (given.shape, given.stride()) == (returned.shape, returned.stride())


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("queries", [1, 197])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_gpu_kernel(backend, queries):
    with sdpa_kernel([getattr(SDPBackend, backend), SDPBackend.MATH], set_priority=True):
        assert_accurate(draw(queries, 197, 64, DEVICE))
