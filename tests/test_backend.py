"""Which backend an op takes, and what it says about bad arguments."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fundusfast as ff
from fundusfast.diagnostics import accuracy, samples
from fundusfast.errors import BackendError, InputError
from fundusfast.kernels import extension
from fundusfast.ops import backend, support
from fundusfast.reference import thin as reference_thin
from tests.helpers import op_calls, small_vit

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture
def card(monkeypatch):
    """Makes torch report a card of some compute capability, with Triton out of its interpreter."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    support._triton_problem.cache_clear()
    yield lambda *capability: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _=None: capability)
    support._triton_problem.cache_clear()


@pytest.mark.parametrize(("images", "dtype", "fused"), [(2, BF16, True), (128, FP32, False), (1024, FP32, True)])
def test_few_tokens_on_a_cpu_take_plain_pytorch(images, dtype, fused):
    for rows, calls in ((2, 0), (2048, 1)):
        assert op_calls(samples.qkv((rows, 16, 32)).to(CPU, dtype).forward)["lora_linear"] == calls
    block = ff.nn.DualAdaptBlock(small_vit(embed_dim=32).blocks[0]).to(dtype)
    call = partial(block, torch.randn(images, 32, 32, dtype=dtype), torch.zeros(images, dtype=torch.long))
    assert op_calls(call)["vit_block"] == fused
    block.low_memory = True
    assert op_calls(call)["vit_block"] == 1


@pytest.mark.parametrize(
    ("capability", "dtype", "rank", "reason"),
    [
        ((9, 0), torch.bfloat16, 64, None),
        ((8, 0), torch.float32, 8, None),
        ((7, 5), torch.bfloat16, 8, "compute capability 8.0, and this card has 7.5"),
        ((9, 0), torch.float64, 8, "do not serve torch.float64"),
        ((9, 0), torch.float16, 65, "up to 64, not 65"),
    ],
)
def test_what_a_kernel_cannot_serve_gets_the_reference(card, capability, dtype, rank, reason):
    card(*capability)
    with FakeTensorMode():
        x = torch.empty(2, 8, 16, 16, dtype=dtype, device=GPU)
    assert backend.takes_kernel("op", "Triton", x, rank) == (reason is None)
    if reason:
        with ff.use_backend("kernels"), pytest.raises(BackendError, match=reason):
            backend.takes_kernel("op", "Triton", x, rank)


def test_cpu_tensors_are_interpreted_only_on_demand(card, monkeypatch):
    with ff.use_backend("kernels"), pytest.raises(BackendError, match="TRITON_INTERPRET=1"):
        samples.lap().forward()
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    support._triton_problem.cache_clear()
    assert not backend.takes_kernel("op", "Triton", torch.ones(1))


def test_a_rank_past_the_kernels_limit_still_works():
    sample = samples.projection(rank=70, width=70)
    torch.testing.assert_close(sample.results("auto"), sample.results("reference"), rtol=1e-4, atol=1e-4)


def test_without_the_extension_the_copula_takes_its_reference(monkeypatch):
    expected = samples.copula().results("kernels")
    monkeypatch.setattr(extension, "problem", lambda _: "it is not built")
    monkeypatch.delattr(extension, "call")
    torch.testing.assert_close(samples.copula().results("auto"), expected)
    check = accuracy.check(samples.copula(), CPU, torch.float32)
    assert (check.backend, check.reason, check.failure) == ("PyTorch", "it is not built", None)


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_faulty_leaf_is_caught(monkeypatch, factor):
    right = reference_thin.thin_products
    monkeypatch.setattr(reference_thin, "thin_products", lambda *args, **kwargs: factor * right(*args, **kwargs))
    with pytest.raises(BackendError, match=r"lora_qkv does not match its reference.*d lora_a is off"):
        accuracy.require_sound([samples.lap(), samples.qkv()], CPU, torch.bfloat16)


def test_checks_leave_the_generator_alone():
    state = torch.get_rng_state()
    accuracy.require_sound([samples.qkv(dropout=0.5)], CPU, torch.float32)
    assert torch.equal(torch.get_rng_state(), state)


def test_backend_is_restored_after_an_error():
    with pytest.raises(InputError, match="not 'triton'"), ff.use_backend("reference"), ff.use_backend("triton"):
        pass
    assert backend.current_backend() == "auto"


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (samples.lap, {"features": torch.ones(3, 4, 5)}, r"features must have shape \(B, C, H, W\)"),
        (samples.lap, {"features": torch.ones(1, 3, 4, 5, dtype=torch.uint8)}, "floating point"),
        (samples.lap, {"ratio": 0.5}, "ratio must be at least 1"),
        (samples.qkv, {"targets": ("v", "q")}, "in that order"),
        (samples.qkv, {"targets": ("q",)}, r"lora_a must have shape \(1, rank, 40\)"),
        (samples.qkv, {"dropout": 1.0}, "dropout must be"),
        (samples.qkv, {"weight": torch.ones(120, 40).half()}, "weight is torch.float16"),
        (samples.linear, {"lora_b": torch.ones(72, 7)}, r"lora_b must have shape \(72, 8\)"),
        (samples.linear, {"bias": torch.ones(72, device="meta")}, "bias is on meta"),
        (samples.projection, {"eye": torch.tensor([0, 1, 2, 0, 1])}, "eye must be between 0 and 1"),
        (samples.projection, {"eye": torch.tensor([0, 1, -1, 0, 1])}, "eye must be between 0 and 1"),
        (samples.projection, {"eye": torch.zeros(5)}, "eye must hold integers"),
        (samples.projection, {"lora_b": None}, "or neither"),
        (samples.projection, {"up_bias": torch.ones(3, 40)}, "up_bias must have shape"),
        (samples.ndtr, {"k": torch.ones(2)}, "do not broadcast"),
        (samples.copula, {"gamma": torch.eye(3)}, r"gamma must have shape \(4, 4\)"),
        (samples.copula, {"y_binary": torch.ones(67)}, "y_binary must have shape"),
        (samples.copula, {"reduction": "max"}, "reduction must be"),
    ],
)
@pytest.mark.parametrize("name", ["auto", "reference"])
def test_bad_arguments_are_named(make, change, message, name):
    sample = make()
    with ff.use_backend(name), pytest.raises(InputError, match=message):
        sample.function(**sample.inputs | change)
