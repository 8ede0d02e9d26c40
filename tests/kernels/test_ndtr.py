"""log Φ₂ against an oracle that shares no formula with it."""

import math
from functools import cache

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.special import log_ndtr

import fundusfast as ff
from fundusfast.errors import InputError
from tests.helpers import DEVICE
from tests.oracle import REGIMES, draw, oracle

BOUNDS = {torch.float64: (1e-12, 1e-8), torch.float32: (1e-6, 1e-5)}  # of the value and the gradient
POINTS = [
    (0.3, -1.2, 0.4),
    (0.0, 0.0, -0.7),
    (-3.0, -3.0, -0.9),
    (8.5, 7.0, -0.5),
    (-38.0, 4.0, 0.9),
    (-35.0, -39.0, -0.98),
    (-6.0, -5.5, 0.9999),
    (2.0, -2.0001, -0.9999),
    (-7.0, 7.001, -0.99999),
    (1e-7, 2e-7, 0.2),
]


def evaluate(backend, *point, dtype=torch.float64):
    inputs = [torch.tensor(x, dtype=dtype, device=DEVICE, requires_grad=True) for x in point]
    with ff.use_backend(backend):
        value = ff.ops.log_ndtr2(*inputs)
    assert value.dtype == dtype
    return torch.stack([value, *torch.autograd.grad(value.sum(), inputs)]).tolist()


def assert_within(found, exact, value, gradient):
    errors = np.abs(np.subtract(found, exact)) / np.maximum(1, np.abs(exact))
    assert errors[0].max() <= value
    assert errors[1:].max() <= gradient


@cache
def table():
    points = np.hstack([np.float32(POINTS).T, *(draw(regime, 12) for regime in REGIMES)])
    return points, np.array([oracle(*point) for point in points.T]).T


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_kernel_against_the_oracle(dtype, lanes):
    assert_within(evaluate("kernels", *table()[0], dtype=dtype), table()[1], *BOUNDS[dtype])


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_reference_against_the_oracle(dtype):
    assert_within(evaluate("reference", *table()[0], dtype=dtype), table()[1], *BOUNDS[dtype])


@pytest.mark.parametrize("regime", REGIMES)
def test_kernel_against_the_reference_on_many_points(regime, lanes):
    points = draw(regime, 5001, seed=1)
    assert_within(evaluate("kernels", *points), evaluate("reference", *points), *BOUNDS[torch.float64])


@pytest.mark.parametrize("point", [(-5e3, -4e3, -0.9999), (-3e4, 20.0, 0.3), (-1.0, 0.5, -1 + 1e-12)], ids=str)
def test_kernels_gradient_stays_exact_where_the_value_is_vast(point, lanes):
    assert_within(*(np.array(x)[:, None] for x in (evaluate("kernels", *point), oracle(*point))), 1e-14, 1e-12)


@pytest.mark.parametrize("rho", [0.0, 0.5])
def test_kernel_gives_the_slope_of_a_far_edge(rho, lanes):
    _, d_h, d_k, _ = evaluate("kernels", -1e20, -1e3, rho)
    assert [d_h, d_k] == pytest.approx([1e20, 0 if rho else 1e3 + 1e-3])


@pytest.mark.parametrize("backend", ["kernels", "reference"])
@pytest.mark.parametrize("point", [(8.5, 7.0, -0.5), (9.0, 9.0, 0.99), (20.0, 21.0, 0.9), (6.0, 6.0, -0.999)], ids=str)
def test_a_value_near_zero_keeps_its_relative_accuracy(backend, point):
    h, k, rho = point
    outside = mpmath.ncdf(-h) + mpmath.ncdf(-k) - math.exp(oracle(-h, -k, rho)[0])
    assert evaluate(backend, *point)[0] == pytest.approx(math.log1p(-outside), rel=1e-11, abs=0)


def test_a_point_does_not_depend_on_its_neighbours_or_the_threads(lanes, monkeypatch):
    points = np.hstack([draw(regime, 5003) for regime in REGIMES])
    order, alone = np.random.default_rng(0).permutation(points.shape[1]), np.array(evaluate("kernels", *points))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    assert np.array_equal(evaluate("kernels", *points[:, order]), alone[:, order])


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.bool], ids=str)
def test_every_value_of_a_narrow_dtype_is_read_exactly(dtype):
    bits = torch.arange(-(2**15), 2**15, device=DEVICE).short()
    h = bits.view(dtype) if dtype.is_floating_point else bits.to(dtype)
    with ff.use_backend("kernels"):
        found, expected = (ff.ops.log_ndtr2(x, 0.3, 0.5) for x in (h, h.float()))
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("backend", ["kernels", "reference"])
def test_limits(backend, lanes):
    marginal = math.log(mpmath.ncdf(0.5))
    slope = float(mpmath.npdf(0.5) / mpmath.ncdf(0.5))
    assert evaluate(backend, 0.5, math.inf, 0.3) == pytest.approx([marginal, slope, 0, 0])
    assert evaluate(backend, 0.5, 2.0, 1.0) == pytest.approx([marginal, slope, 0, 0])
    assert evaluate(backend, 0.5, 0.5, -1.0)[0] == pytest.approx(math.log(2 * mpmath.ncdf(0.5) - 1))
    assert evaluate(backend, math.inf, math.inf, -0.3) == [0, 0, 0, 0]
    assert evaluate(backend, -math.inf, 1.0, 0.3) == [-math.inf, 0, 0, 0]
    assert evaluate(backend, -1.0, 0.5, -1.0) == [-math.inf, 0, 0, 0]
    for point in [(math.nan, 0.0, 0.0), (0.0, math.nan, 1.0), (0.0, 0.0, math.nan), (0.0, 0.0, 1.01)]:
        assert math.isnan(evaluate(backend, *point)[0])


@given(st.floats(-40, 40), st.floats(-40, 40), st.floats(-0.9999, 0.9999))
def test_two_orthants_make_a_half_plane(h, k, rho):
    half_plane = log_ndtr(torch.tensor(h, dtype=torch.float64)).item()
    for backend in ("kernels", "reference"):
        parts = torch.tensor([evaluate(backend, h, k, rho)[0], evaluate(backend, h, -k, -rho)[0]], dtype=torch.float64)
        assert parts.logsumexp(0).item() == pytest.approx(half_plane, rel=1e-12, abs=1e-12)


def test_broadcasts_tensors_and_numbers():
    h = torch.randn(3, 1, device=DEVICE, requires_grad=True)
    k = torch.randn(4, device=DEVICE)
    value = ff.ops.log_ndtr2(h, k, 0.0)
    expected = log_ndtr(h) + log_ndtr(k)
    torch.testing.assert_close(value, expected)
    torch.testing.assert_close(*(torch.autograd.grad(t.sum(), h) for t in (value, expected)))


@given(st.floats(), st.floats(), st.floats(-1, 1))
def test_any_floats_stay_within_the_frechet_bounds(h, k, rho):
    marginal = log_ndtr(torch.tensor([h, k], dtype=torch.float64)).min().item()
    for backend in ("kernels", "reference"):
        value, *gradient = evaluate(backend, h, k, rho)
        assert math.isnan(value) if math.isnan(marginal) else value <= marginal * (1 - 1e-12) + 1e-300
        assert math.isnan(value) or all(slope >= 0 for slope in gradient)


@pytest.mark.parametrize("backend", ["kernels", "reference"])
def test_second_derivative(backend):
    point = [torch.tensor(x, dtype=torch.float64, device=DEVICE, requires_grad=True) for x in np.transpose(POINTS[:3])]
    with ff.use_backend(backend):
        assert torch.autograd.gradgradcheck(ff.ops.log_ndtr2, point)


@pytest.mark.parametrize(("k", "message"), [(np.zeros(3), "k must be a real tensor"), (torch.zeros(2), "broadcast")])
def test_bad_arguments_are_named(k, message):
    with pytest.raises(InputError, match=message):
        ff.ops.log_ndtr2(torch.zeros(3), k, 0.5)
