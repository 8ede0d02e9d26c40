"""The copula loss is a density, and the one that the model defines."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special, stats
from torch.utils._python_dispatch import TorchDispatchMode

import fundusfast as ff
from fundusfast.diagnostics import samples
from fundusfast.errors import InputError
from fundusfast.kernels import copula as kernels
from tests.helpers import DEVICE
from tests.oracle import oracle


@pytest.fixture(params=["kernels", "reference"], autouse=True)
def backend(request):
    with ff.use_backend(request.param):
        yield


def complete(patients=20, continuous=2, binary=2):
    return samples.copula(patients, continuous, binary, missing=False).map(lambda _, t: t.to(DEVICE).double()).inputs


def loss(inputs, **changes):
    return ff.ops.copula_nll(**inputs | changes, reduction="none")


@pytest.mark.parametrize("binary", [1, 2, 5])
def test_independence_gives_gaussian_nll_plus_bce(binary):
    t = complete(binary=binary)
    logit = (30 * t["logit"]).clamp(-100, 100)
    expected = -torch.distributions.Normal(t["mean"], t["sigma"]).log_prob(t["y_continuous"]).sum(1)
    expected += F.binary_cross_entropy_with_logits(logit, t["y_binary"], reduction="none").sum(1)
    found = loss(t, logit=logit, gamma=torch.eye(2 + binary, device=DEVICE))
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)
    gradients = (torch.autograd.grad(x.sum(), [t["mean"], logit]) for x in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=1e-10)


def test_matches_the_papers_equations():
    """Equation 3's signed sum over four corners, each the integral of equation 4; and 5 and 6 up to their constant."""
    t = {name: x.detach().cpu().numpy() for name, x in complete(4).items()}
    sigma, gamma, density = t["sigma"], t["gamma"], stats.multivariate_normal(cov=t["gamma"]).pdf
    nodes, weights = special.roots_legendre(200)
    for n, found in enumerate(loss(complete(4)).tolist()):
        q = (t["y_continuous"][n] - t["mean"][n]) / sigma

        def copula_derivative(u, q=q):
            half = (special.ndtri(u).clip(-12, 12) + 12) / 2
            x = np.stack(np.meshgrid(*(half[:, None] * (nodes + 1) - 12)), -1)
            mass = weights @ density(np.dstack([np.broadcast_to(q, x.shape), x])) @ weights * half.prod()
            return mass / stats.norm.pdf(q).prod()

        cdfs = [
            stats.bernoulli(p).cdf([y - 1, y])
            for p, y in zip(special.expit(t["logit"][n]), t["y_binary"][n], strict=True)
        ]
        corners = sum((-1) ** (i + j) * copula_derivative([cdfs[0][i], cdfs[1][j]]) for i in (0, 1) for j in (0, 1))
        assert found == pytest.approx(-np.log(stats.norm.pdf(q).prod() / sigma.prod() * corners), rel=1e-8)

        conditional = corners * stats.norm.pdf(q).prod() / stats.multivariate_normal(cov=gamma[:2, :2]).pdf(q)
        constant = np.log(2 * np.pi * sigma.prod() * np.linalg.det(gamma[:2, :2]) ** 0.5)
        assert found - constant == pytest.approx(q @ np.linalg.solve(gamma[:2, :2], q) / 2 - np.log(conditional))


def test_more_binary_labels_give_the_mean_over_each_labels_pairs():
    t = complete(binary=4)
    none = t["y_binary"] * math.nan
    masks = [torch.isin(torch.arange(4), torch.tensor(pair)).to(DEVICE) for pair in itertools.combinations(range(4), 2)]
    pairs = sum(loss(t, y_binary=t["y_binary"].where(mask, none)) - loss(t, y_binary=none) for mask in masks)
    torch.testing.assert_close(loss(t), loss(t, y_binary=none) + pairs / 3)


@pytest.mark.parametrize("shape", [(13, 0, 1), (13, 3, 0), (300, 2, 2), (21, 9, 7), (5, 40, 3)], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_any_number_of_labels_at_each_vector_width(shape, reduction, lanes, monkeypatch):
    sample = samples.copula(*shape).to(DEVICE, torch.float64)
    sample.inputs["reduction"] = reduction
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr("fundusfast.kernels.extension._POINTS_A_THREAD", 1)
    torch.testing.assert_close(sample.results("kernels"), sample.results("reference"), rtol=1e-10, atol=1e-10)


def test_binary_outcomes_sum_to_the_loss_without_them():
    t = complete()
    outcomes = [t["y_binary"].new_tensor(y).expand(20, 2) for y in itertools.product([0, 1], repeat=2)]
    log_p = torch.stack([-loss(t, y_binary=y) for y in outcomes])
    torch.testing.assert_close(log_p.logsumexp(0), -loss(t, y_binary=outcomes[0] * math.nan))
    first_only = t["y_binary"].new_tensor([0, math.nan]).expand(20, 2)
    torch.testing.assert_close(log_p[:2].logsumexp(0), -loss(t, y_binary=first_only))


def test_a_missing_continuous_label_is_a_smaller_model():
    t = complete(continuous=3)
    y, kept = t["y_continuous"].clone(), [0, 2, 3, 4]
    y[:, 1] = math.nan
    smaller = {name: t[name][..., [0, 2]] for name in ("mean", "y_continuous", "sigma")}
    torch.testing.assert_close(loss(t, y_continuous=y), loss(t, **smaller, gamma=t["gamma"][kept][:, kept]))


def test_a_patient_without_labels_adds_nothing():
    t = complete()
    losses = loss(t, y_continuous=t["y_continuous"] * math.nan, y_binary=t["y_binary"] * math.nan)
    assert not losses.any()
    assert not any(grad.any() for grad in torch.autograd.grad(losses.sum(), [t["mean"], t["logit"]]))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_confidently_wrong_predictions_against_mpmath(dtype):
    t = complete(6)
    logit = (100 * t["logit"].sign()).detach().to(dtype).requires_grad_()
    mean = (t["y_continuous"] + 50 * t["sigma"] * t["mean"].sign()).detach().to(dtype).requires_grad_()
    found = loss(t, mean=mean, logit=logit)
    d_mean, d_logit = (grad.cpu().double().numpy() for grad in torch.autograd.grad(found.sum(), [mean, logit]))
    t = {name: x.detach().cpu().double().numpy() for name, x in (t | {"mean": mean, "logit": logit}).items()}

    probit = -special.ndtri_exp(-100.0)
    precision = np.linalg.inv(t["gamma"][:2, :2])
    slopes = t["gamma"][2:, :2] @ precision
    cov = t["gamma"][2:, 2:] - slopes @ t["gamma"][:2, 2:]
    for n, q in enumerate((t["y_continuous"] - t["mean"]) / t["sigma"]):
        sign = (2 * t["y_binary"][n] - 1) / cov.diagonal() ** 0.5
        value, *d_u, _ = oracle(*sign * (np.sign(t["logit"][n]) * probit + slopes @ q), sign.prod() * cov[0, 1])
        expected = np.log(t["sigma"]).sum() - stats.multivariate_normal(cov=t["gamma"][:2, :2]).logpdf(q) - value
        assert found[n].item() == pytest.approx(expected, rel=max(torch.finfo(found.dtype).eps, 1e-12))
        close = {"rel": max(torch.finfo(dtype).eps, 1e-8), "abs": 1e-7}
        assert d_mean[n] == pytest.approx(((sign * d_u) @ slopes - precision @ q) / t["sigma"], **close)
        assert d_logit[n] == pytest.approx(-sign * d_u * np.exp(-100 - stats.norm.logpdf(probit)), **close)


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("y_binary", (1, 0), 0.5, r"y_binary\[1, 0\] must be 0, 1 or NaN, not 0.5"),
        ("y_continuous", (1, 1), math.inf, r"y_continuous\[1, 1\] must be finite"),
        ("sigma", 0, 0.0, "sigma must be positive"),
        ("sigma", 1, -1.0, "sigma must be positive"),
        ("gamma", (0, 3), 0.01, "symmetric"),
        ("gamma", ([0, 3], [3, 0]), math.nan, "finite"),
        ("gamma", (2, 2), 1.1, "ones on its diagonal"),
        ("gamma", ([0, 1, 0, 2, 1, 2], [1, 0, 2, 0, 2, 1]), -0.6, "positive definite"),
    ],
)
def test_bad_values_are_named_or_where_that_would_stall_give_nan(name, index, value, message):
    t = complete(3)
    t["y_continuous"][:, 0] = math.nan  # a parameter is checked even if no patient needs it
    t[name][index] = value
    if DEVICE.type == "cpu":
        with pytest.raises(InputError, match=message):
            loss(t)
    torch.compiler.reset()
    found = torch.compile(loss, fullgraph=True, backend="eager")(t)
    assert found.isnan().tolist() == [name in ("sigma", "gamma"), True, name in ("sigma", "gamma")]
    assert torch.autograd.grad(found.sum(), t["logit"])[0][1].isnan().any()


@pytest.mark.parametrize("name", ["mean", "logit"])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_prediction_that_is_not_finite_matters_only_if_its_label_was_measured(name, value):
    t = complete(3)
    labels = t["y_continuous" if name == "mean" else "y_binary"]
    labels[0, 0] = math.nan
    expected = loss(t)
    t[name].data[:2, 0] = value
    torch.testing.assert_close(loss(t), expected * expected.new_tensor([1, math.nan, 1]), equal_nan=True)


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.names.append(op.name())
        return op(*args, **(kwargs or {}))


@pytest.mark.sanitize
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_one_launch_forward_and_one_backward(dtype):
    t = complete(32)
    head = torch.cat([t["mean"], t["logit"]], 1).detach().to(dtype)
    mean, logit = (part.requires_grad_() for part in head.split(2, 1))
    inputs, one = [mean, logit, t["y_continuous"], t["y_binary"].long()], torch.ones((), device=DEVICE)
    module = ff.nn.CopulaLoss(t["sigma"], t["gamma"])
    with ff.use_backend("kernels"), Launches() as outside:
        torch.autograd.grad(module(*inputs), [mean, logit], one)
    with Launches() as inside:
        kernels.copula_nll(*inputs, t["sigma"], t["gamma"], "mean")
    assert (outside.names, inside.names) == (["fundusfast::copula_nll", "aten::mul.out"], [])


def test_reductions_and_the_module():
    t = complete()
    data = [t[name] for name in ("mean", "logit", "y_continuous", "y_binary")]
    for reduction, reduce in (("mean", torch.mean), ("sum", torch.sum)):
        module = ff.nn.CopulaLoss(t["sigma"], t["gamma"], reduction).half()  # must not round its parameters
        torch.testing.assert_close(module(*data), reduce(loss(t)), rtol=1e-13, atol=0)
