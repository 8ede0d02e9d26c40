"""log Φ₂ against an oracle that shares no formula with it."""

import math

import mpmath
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.special import log_ndtr

import fundusfast as ff
from fundusfast.errors import BackendError
from tests.helpers import DEVICE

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


def oracle(h, k, rho):
    """∫ φ(x) Φ((k − ρx) / s) dx up to h. Break points crowd around the end and around Φ's step."""
    h, k, rho = map(mpmath.mpf, (h, k, rho))
    s = mpmath.sqrt(1 - rho**2)

    def density(x):
        return mpmath.npdf(x) * mpmath.ncdf((k - rho * x) / s)

    marks = {c + sign * 4.0**e for c in (h, k / rho, rho * k) for sign in (-1, 1) for e in range(-6, 3)}
    marks = [*sorted(mark for mark in marks if mark < h), h]
    peak = max(map(density, marks))
    value = peak * mpmath.quad(lambda x: density(x) / peak, marks, method="gauss-legendre")
    d_k = mpmath.npdf(k) * mpmath.ncdf((h - rho * k) / s)
    d_rho = mpmath.npdf(h) * mpmath.npdf((k - rho * h) / s) / s
    return [float(x) for x in (mpmath.log(value), density(h) / value, d_k / value, d_rho / value)]


def evaluate(backend, *point):
    inputs = [torch.tensor(x, dtype=torch.float64, device=DEVICE, requires_grad=True) for x in point]
    with ff.use_backend(backend):
        value = ff.ops.log_ndtr2(*inputs)
    return [t.item() for t in (value, *torch.autograd.grad(value, inputs))]


@pytest.mark.parametrize("point", POINTS, ids=str)
def test_value_and_gradient(point):
    with mpmath.workdps(25):
        value, *gradient = oracle(*point)
    for backend in ("kernels", "reference"):
        found = evaluate(backend, *point)
        assert found[0] == pytest.approx(value, rel=1e-12, abs=1e-12)
        assert found[1:] == pytest.approx(gradient, rel=1e-8, abs=1e-8)


@pytest.mark.parametrize("backend", ["kernels", "reference"])
def test_limits(backend):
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


def test_second_derivative_is_right_or_refused():
    point = [torch.tensor([x], dtype=torch.float64, device=DEVICE, requires_grad=True) for x in POINTS[0]]
    with ff.use_backend("reference"):
        assert torch.autograd.gradgradcheck(ff.ops.log_ndtr2, point)
    with ff.use_backend("kernels"), pytest.raises(BackendError, match="second derivative"):
        torch.autograd.grad(ff.ops.log_ndtr2(*point), point, create_graph=True)
