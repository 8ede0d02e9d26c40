"""The inverted-residual block: what the tables of `test_accuracy.py` and `test_rules.py` do not reach."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fundusfast as ff
from fundusfast.diagnostics import samples
from fundusfast.ops.backend import leaves
from fundusfast.reference import maps
from fundusfast.reference.conv_layers import BatchNorm, Map, Window
from tests.helpers import DEVICE, outputs_and_gradients, perturbed, small_efficientnet

windows = st.tuples(st.sampled_from([3, 5]), st.sampled_from([1, 2]), st.booleans())
modes = st.sampled_from(["train", "frozen", "infer"])


def assert_same_function(sample, backend, dtype, tolerance):
    exact = sample.to(DEVICE, torch.float64).results("reference")
    for name, found in sample.to(DEVICE, dtype).results(backend).items():
        assert (found - exact[name]).abs().max() <= tolerance * max(1, exact[name].abs().max()), name


@settings(max_examples=8)
@given(st.integers(1, 20), st.integers(3, 9), st.integers(1, 10), st.integers(0, 20), windows, modes, st.booleans())
def test_kernels_on_any_shape(channels, height, width, inner, window, mode, low_memory):
    sample = samples.mbconv((2, channels, height, width), inner, 6, window, 3, mode, low_memory)
    assert_same_function(sample, "kernels", torch.float32, 1e-4)


@settings(max_examples=60)
@given(st.integers(1, 20), st.integers(1, 12), st.integers(1, 12), st.integers(0, 20), windows, modes, st.booleans())
def test_pytorchs_leaves_on_any_shape_an_image_at_a_time(channels, height, width, inner, window, mode, low_memory):
    sample = samples.mbconv(
        (3, channels, height, width), inner, None if window[1] == 1 else 6, window, 3, mode, low_memory
    )
    with mock.patch.object(maps, "PART_BYTES", 1):
        assert_same_function(sample, "auto", torch.float64, 1e-10)


@pytest.mark.parametrize("programs", [1, 9, 1024])
def test_any_split_of_the_work(programs):
    """Several tiles to a run, several runs to an image, and a last group of runs that is not full."""
    kernels = leaves("maps", True), leaves("depthwise", True)
    with mock.patch.object(kernels[0], "PROGRAMS", programs), mock.patch.object(kernels[1], "LEAST_SPAN", 1):
        assert_same_function(samples.mbconv((3, 4, 19, 7), 5), "kernels", torch.float32, 1e-4)


@pytest.mark.parametrize("kernel", [True, False], ids=["kernels", "pytorch"])
@pytest.mark.parametrize("name", ["pointwise", "depthwise"])
def test_variance_survives_a_large_mean(name, kernel):
    """A mean of 10,000 spreads: in float32, the mean of the squares would keep no digit of the variance."""
    x, ones = 1e4 + torch.randn(2, 24, 16, 8, device=DEVICE), torch.ones(8, device=DEVICE)
    norm, centre = BatchNorm(ones, ones, None, None, None, 0.0, 0.1, True), x.new_zeros(8, 1, 3, 3)
    centre[..., 1, 1] = 1
    arguments = (
        (ones.diag()[..., None, None], norm, True) if name == "pointwise" else (centre, Window(3, 1, False), norm)
    )
    stats = leaves(name, kernel).forward(Map(x), *arguments).stats.double()
    var, mean = torch.var_mean(x.double(), (0, 1, 2), correction=0)
    torch.testing.assert_close(stats[0], mean, rtol=2e-6, atol=0)
    torch.testing.assert_close(stats[-1], var, rtol=1e-3, atol=0)


@pytest.mark.sanitize
@pytest.mark.parametrize("memory", ["normal", "low"])
def test_a_network_keeps_its_results_and_running_statistics(memory):
    stock = perturbed(small_efficientnet(["ds_r2_k3_s1_c8_se0.25", "ir_r1_k3_s2_e3_c16_se0.25"])).to(DEVICE)
    model, images = ff.fuse(copy.deepcopy(stock), memory), torch.randn(2, 3, 8, 15, device=DEVICE)
    with ff.use_backend("kernels"):
        found = outputs_and_gradients(model, images), model.state_dict()
        with torch.no_grad():
            folded = model.eval()(images)
    expected = outputs_and_gradients(stock, images), stock.state_dict()
    torch.testing.assert_close((found, folded), (expected, stock.eval()(images)), rtol=1e-3, atol=1e-4)


def test_cdcl_compiles_to_one_graph_with_inductor():
    torch.compiler.reset()
    images, found = torch.randn(3, 3, 8, 16, device=DEVICE), []
    for compiled in (False, True):
        torch.manual_seed(0)
        model = ff.CdCL(
            small_efficientnet(["ds_r2_k3_s1_c8_se0.25"], num_classes=0), 2, scale_bias_correction=False
        ).to(DEVICE)
        if compiled:
            model.compile(fullgraph=True, options={"fallback_random": True})
        with ff.use_backend("kernels"):
            found.append((outputs_and_gradients(model, images), model.state_dict()))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
