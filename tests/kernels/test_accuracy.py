"""Against the float64 reference, outputs and gradients err by at most twice what stock PyTorch does."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fundusfast as ff
from fundusfast.diagnostics import samples
from fundusfast.diagnostics.accuracy import errors
from fundusfast.reference import lap
from tests.helpers import DEVICE

pytestmark = [pytest.mark.usefixtures("nan_buffers"), pytest.mark.filterwarnings("ignore:.*eterministic")]

PRECISIONS = {
    "fp32": (torch.float32, False),
    "fp16": (torch.float16, False),
    "bf16": (torch.bfloat16, False),
    "autocast-fp16": (torch.float16, True),
    "autocast-bf16": (torch.bfloat16, True),
}
USUAL = {
    "lap-nchw": partial(samples.lap, channels_last=False),
    "lap-channels-last": samples.lap,
    "linear": partial(samples.linear, dropout=0.2),
    "qkv": samples.qkv,
    "projection": partial(samples.projection, width=8, frozen=False, dropout=0.2),
    "block": partial(samples.block, width=16, depth=2),  # with fewer biases, a ratio of their errors is luck
    "block-low-memory": partial(samples.block, depth=2, low_memory=True, first_token=True),
    "block-every-layer": partial(samples.block, (2, 19, 32), 4, 0, ("qkv", "proj", "fc1", "fc2"), 0.2, gains=True),
    "mbconv": partial(samples.mbconv, (3, 12, 8, 8)),
    "mbconv-folded": partial(samples.mbconv, (3, 12, 8, 8), mode="infer"),
    "head-linear": samples.head_linear,
    "ndtr": samples.ndtr,
    "copula": samples.copula,
}
ODD = {
    "lap-r3": partial(samples.lap, (2, 70, 16, 16), 3),
    "lap-many-tokens": partial(samples.lap, (1, 19, 23, 17), 8, False),
    "lap-ratio-above-size": partial(samples.lap, (3, 33, 2, 3), 5),
    "lap-one-window": partial(samples.lap, (3, 33, 7, 5), 1),
    "linear-matrix": partial(samples.linear, (263, 17), 70, 3),
    "qkv-k-rank-1": partial(samples.qkv, (3, 35, 67), 1, "k"),
    "qkv-kv-rank-17": partial(samples.qkv, (2, 33, 23), 17, "kv", 0.3),
    "qkv-all-rank-64": partial(samples.qkv, (1, 37, 71), 64, "qkv", 0.1, frozen=False),
    "projection-rank-1-width-64": partial(samples.projection, (3, 35, 67), 1, 64),
    "projection-rank-64-width-1": partial(samples.projection, (9, 5, 71), 64, 1, eyes=9, dropout=0.1),
    "projection-no-lora-one-eye": partial(samples.projection, (2, 259, 21), 0, 17, eyes=1, frozen=False),
    "projection-not-square": partial(samples.projection, (7, 1, 23), 5, 5, eyes=3, channels=69),
    "block-all-rank-64": partial(samples.block, (2, 35, 69), 64, 33, ("q", "k", "v", "proj"), heads=3),
    "block-k-dropout": partial(samples.block, (9, 7, 22), 3, 5, ("k", "v", "proj"), 0.3, depth=2, first_token=True),
    "block-mlp-low-memory": partial(samples.block, (2, 9, 48), 5, 0, ("fc1", "fc2"), 0, 1, True, 2, True),
    "block-no-lora": partial(samples.block, (2, 263, 16), 0, 17, (), heads=1),
    "mbconv-5x5-strided": partial(samples.mbconv, (2, 7, 10, 9), 35, 69, (5, 2, True), 33),
    "mbconv-no-expansion": partial(samples.mbconv, (3, 21, 5, 7), None, None, (5, 1, False), low_memory=True),
    "mbconv-frozen-strided": partial(samples.mbconv, (3, 35, 7, 10), 67, 10, (3, 2, False), 19, "frozen"),
    "mbconv-folded-strided": partial(samples.mbconv, (2, 37, 10, 11), None, 5, (3, 2, True), 9, "infer"),
    "copula-many-labels": partial(samples.copula, 41, 5, 4),
    "copula-binary-only": partial(samples.copula, 41, 0, 2),
    "copula-continuous-only": partial(samples.copula, 41, 3, 0),
}


def assert_accurate(sample, backend, dtype):
    # Where stock PyTorch happens to be exact, one rounding to the dtype is still allowed.
    rounding = torch.finfo(dtype).eps / 2
    found = errors(sample, backend)
    assert {name: pair for name, pair in found.items() if not pair[0] <= max(2 * pair[1], rounding)} == {}


@pytest.mark.parametrize("backend", ["kernels", "auto"])
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("case", USUAL)
def test_every_precision(case, precision, backend):
    dtype, autocast = PRECISIONS[precision]
    assert_accurate(USUAL[case]().to(DEVICE, dtype, autocast), backend, dtype)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("autocast-bf16", marks=pytest.mark.sanitize)])
@pytest.mark.parametrize("case", ODD)
def test_odd_shapes(case, precision):
    dtype, autocast = PRECISIONS[precision]
    sample = ODD[case]().to(DEVICE, dtype, autocast)
    assert_accurate(sample, "kernels", dtype)
    assert_accurate(sample, "auto", dtype)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="too slow for the interpreter")
@pytest.mark.parametrize("precision", ["fp32", "autocast-bf16"])
@pytest.mark.parametrize(
    "make",
    [
        partial(samples.lap, (8, 1536, 16, 21)),
        partial(samples.qkv, (64, 197, 768)),
        partial(samples.projection, (64, 197, 768), width=8),
        partial(samples.block, (64, 197, 768), width=8, heads=12, depth=2, first_token=True),
        partial(samples.mbconv, (8, 24, 256, 325), 27, 12, (3, 2, True)),
        partial(samples.mbconv, (8, 232, 16, 21), 1030, None, (5, 1, False), 58),
    ],
    ids=["lap", "qkv", "projection", "block", "first-mbconv", "late-mbconv"],
)
def test_the_papers_shapes(make, precision):
    dtype, autocast = PRECISIONS[precision]
    assert_accurate(make().to(DEVICE, dtype, autocast), "kernels", dtype)


def assert_same_function(sample):
    """For drawn shapes, where a gradient may be a single number and a ratio of two errors is luck."""
    sample = sample.to(DEVICE, torch.float32)
    exact = sample.to(DEVICE, torch.float64).results("reference")
    torch.testing.assert_close(sample.results("kernels"), exact, check_dtype=False, rtol=1e-4, atol=1e-4)


few_on_a_gpu = settings(max_examples=4 if DEVICE.type == "cuda" else 25)  # each shape is a compilation


@few_on_a_gpu
@given(st.integers(1, 40), st.integers(1, 25), st.integers(1, 25), st.floats(1, 12), st.booleans())
def test_lap_of_any_shape(channels, height, width, ratio, channels_last):
    assert_same_function(sample := samples.lap((2, channels, height, width), ratio, channels_last))
    features = sample.inputs["features"].double()
    torch.testing.assert_close(lap.by_product(features, ratio), lap.lap_flatten(features, ratio))


@pytest.mark.parametrize("channels_last", [False, True])
def test_lap_of_a_large_bfloat16_map_on_a_cpu(channels_last, monkeypatch):
    sample, by_product = samples.lap((2, 400, 16, 21), 4, channels_last), Mock(wraps=lap.by_product)
    monkeypatch.setattr(lap, "by_product", by_product)
    assert_accurate(sample.to("cpu", torch.bfloat16, autocast=True), "auto", torch.bfloat16)
    by_product.assert_called_once()


@few_on_a_gpu
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 64), st.sampled_from(["q", "v", "qk", "qv", "kv", "qkv"]))
def test_qkv_of_any_shape(rows, dim, rank, targets):
    assert_same_function(samples.qkv((rows, dim), rank, targets, dropout=0.25))


@few_on_a_gpu
@given(st.integers(1, 40), st.integers(1, 70), st.integers(0, 64), st.integers(1, 64), st.integers(1, 4))
def test_projection_of_any_shape(tokens, dim, rank, width, eyes):
    assert_same_function(samples.projection((3, tokens, dim), rank, width, eyes))


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize(
    "make",
    [
        partial(samples.lap, (1, 2, 5, 7), 3),
        partial(samples.linear, (2, 3, 4), 5, 2),
        partial(samples.qkv, (2, 3, 4), 2, frozen=False),
        partial(samples.projection, (3, 2, 4), 2, 2, frozen=False),
        partial(samples.block, (2, 3, 4), 2, 2, ("q", "v", "proj", "fc1", "fc2"), depth=2, first_token=True),
        partial(samples.mbconv, (2, 2, 4, 3), 3, 2, (5, 2, True), 2),
        partial(samples.ndtr, 7),
        partial(samples.copula, 9, 2, 3),
    ],
    ids=["lap", "linear", "qkv", "projection", "block", "mbconv", "ndtr", "copula"],
)
def test_gradcheck(make, backend):
    sample = make().to(DEVICE, torch.float64)

    def function(*tensors):
        return sample.function(**sample.inputs | dict(zip(sample.trained, tensors, strict=True)))

    with ff.use_backend(backend):
        assert torch.autograd.gradcheck(function, tuple(sample.trained.values()), nondet_tol=1e-12)
