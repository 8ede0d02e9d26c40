"""The copula loss is a density, and the one that the model defines."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import integrate, special, stats

import fundusfast as ff
from fundusfast.diagnostics import samples
from tests.helpers import DEVICE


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


def test_matches_the_integrated_latent_density():
    t = {name: x.detach().cpu().numpy() for name, x in complete(4).items()}
    density = stats.multivariate_normal(cov=t["gamma"]).pdf
    for n, found in enumerate(loss(complete(4)).tolist()):
        q = (t["y_continuous"][n] - t["mean"][n]) / t["sigma"]
        cuts = special.ndtri(special.expit(-t["logit"][n]))  # a label is 1 where its latent value is above
        box = [(cut, 12) if y else (-12, cut) for cut, y in zip(cuts, t["y_binary"][n], strict=True)]
        mass = integrate.nquad(lambda a, b, q=q: density([*q, a, b]), box, opts={"epsabs": 0, "epsrel": 1e-8})[0]
        assert found == pytest.approx(np.log(t["sigma"]).sum() - np.log(mass), rel=1e-7)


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


def test_confidently_wrong_predictions_keep_their_gradient():
    t = complete()
    logit = (100 * (1 - 2 * t["y_binary"])).float().requires_grad_()
    mean = (t["y_continuous"] + 50 * t["sigma"] * t["mean"].sign()).detach().float().requires_grad_()
    found = loss(t, mean=mean, logit=logit)
    with ff.use_backend("reference"):
        expected = loss(t, mean=mean, logit=logit)
    assert found.isfinite().all()
    torch.testing.assert_close(*((x, *torch.autograd.grad(x.sum(), [mean, logit])) for x in (found, expected)))


def test_a_label_that_is_not_a_class_gives_nan():
    t = complete(3)
    t["y_binary"][1, 0] = 2
    assert loss(t).isnan().tolist() == [False, True, False]


def test_reductions_and_the_module():
    t = complete()
    data = [t[name] for name in ("mean", "logit", "y_continuous", "y_binary")]
    for reduction, reduce in (("mean", torch.mean), ("sum", torch.sum)):
        module = ff.nn.CopulaLoss(t["sigma"], t["gamma"], reduction).half()  # must not round its parameters
        torch.testing.assert_close(module(*data), reduce(loss(t)), rtol=1e-13, atol=0)
