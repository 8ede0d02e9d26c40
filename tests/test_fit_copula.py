import math

import pytest
import torch

import fundusfast as ff
from benchmarks.copula_fit import ESTIMATORS, GAMMAS, excess_loss, simulate
from fundusfast.errors import InputError

GAMMA = GAMMAS["strong"]


def test_likelihood_recovers_the_truth_with_labels_missing():
    data = simulate(GAMMA, 6000, prevalence=0.4, seed=0)
    for labels in data[2:]:
        labels[torch.rand(labels.shape) < 0.1] = math.nan
    fit = ff.fit_copula(*data)
    torch.testing.assert_close(fit.gamma, GAMMA, rtol=0, atol=0.06)
    torch.testing.assert_close(fit.sigma, torch.ones(2).double(), rtol=0, atol=0.03)


def test_twenty_thousand_patients_give_every_entry():
    fit = ff.fit_copula(*simulate(GAMMA, 20_000, prevalence=0.3, seed=1))
    torch.testing.assert_close(fit.gamma, GAMMA, rtol=0, atol=0.04)
    # A normal sample's closed forms.
    assert fit.sigma_se.tolist() == pytest.approx([40_000**-0.5] * 2, rel=0.05)
    assert fit.gamma_se[0, 1].item() == pytest.approx((1 - 0.7**2) / 20_000**0.5, rel=0.05)


def test_the_penalty_beats_the_paper_and_plain_likelihood_on_a_rare_label():
    excess = {name: excess_loss(GAMMA, 0.08, ESTIMATORS[name], 12) for name in ("paper", "penalty 0", "penalty 4")}
    assert excess["penalty 4"] < min(excess["paper"], excess["penalty 0"])


def test_standard_errors_match_the_spread_of_a_composite_fit():
    """With three binary labels, the inverse Hessian alone would be too large by about √2."""
    gamma, fits = 0.5 + 0.5 * torch.eye(4).double(), []
    for _ in range(40):
        latent = torch.randn(500, 4).double() @ torch.linalg.cholesky(gamma).T
        fits.append(ff.fit_copula(torch.zeros(500, 1), torch.zeros(500, 3), latent[:, :1], latent[:, 1:] > 0))
    spread, claimed = torch.stack([f.gamma for f in fits]).std(0), torch.stack([f.gamma_se for f in fits]).mean(0)
    for block in (slice(0, 1), slice(1, 4)):
        assert 0.8 < claimed[1:, block].sum() / spread[1:, block].sum() < 1.25


def test_an_entry_that_no_patient_shows_is_not_claimed_to_be_certain():
    data = simulate(torch.eye(4).double(), 1000, prevalence=0.4, seed=0)
    data[3][:500, 0] = data[3][500:, 1] = math.nan
    fit = ff.fit_copula(*data)
    assert fit.gamma_se[2, 3] > 0.3 > 0.1 > fit.gamma_se[0, 2]
    assert ff.fit_copula(*data, standard_errors=False).gamma_se is None


def test_papers_estimator_is_the_correlation_of_scores():
    mean, logit, y_continuous, y_binary = simulate(GAMMA, 200, prevalence=0.4, seed=0)
    fit = ff.fit_copula(mean, logit, y_continuous, y_binary, method="paper")
    scores = torch.cat([y_continuous - mean, torch.special.ndtri(logit.sigmoid())], 1)
    torch.testing.assert_close(fit.gamma, torch.corrcoef(scores.T))
    torch.testing.assert_close(fit.sigma, (y_continuous - mean).std(0))


def test_identical_eyes_still_give_a_usable_copula():
    data = [t[:, [0, 0]].numpy() for t in simulate(GAMMA, 100, prevalence=0.3, seed=0)]
    with torch.inference_mode():
        fit = ff.fit_copula(*data)
    assert ff.nn.CopulaLoss(fit.sigma, fit.gamma)(*map(torch.from_numpy, data)).isfinite()
    with pytest.raises(InputError, match="singular"):
        ff.fit_copula(*data, method="paper")


@pytest.mark.parametrize("method", ["likelihood", "paper"])
@pytest.mark.parametrize(("continuous", "binary"), [(1, 0), (2, 0), (0, 2)])
def test_labels_of_one_kind(continuous, binary, method):
    data = simulate(GAMMA, 100, prevalence=0.3, seed=0)
    fit = ff.fit_copula(*(t[:, :n] for t, n in zip(data, (continuous, binary) * 2, strict=True)), method=method)
    assert ff.nn.CopulaLoss(fit.sigma, fit.gamma).gamma.shape == (continuous + binary,) * 2


@pytest.mark.parametrize(
    ("which", "rows", "value", "message"),
    [
        (3, slice(None), 0, "column 1 of y_binary has one class"),
        (3, 0, 2, r"y_binary\[0, 1\] must be 0, 1 or NaN"),
        (2, slice(5, None), math.nan, "column 1 of y_continuous has 5 patients"),
        (0, 0, math.inf, "not finite"),
    ],
)
def test_unusable_data_is_named(which, rows, value, message):
    data = simulate(GAMMA, 50, prevalence=0.4, seed=0)
    data[which][rows, 1] = value
    with pytest.raises(InputError, match=message):
        ff.fit_copula(*data)


@pytest.mark.parametrize(
    ("sigma", "gamma", "message"),
    [
        ([0.0], [[1.0]], "sigma must be positive"),
        ([1.0], [[1, 0.5], [0.4, 1]], "symmetric"),
        ([1.0], [[2, 0], [0, 1]], "ones on its diagonal"),
        ([1.0], [[1, 1], [1, 1]], "positive definite"),
        ([1.0, 1.0], [[1.0]], "must be square"),
    ],
)
def test_loss_refuses_bad_parameters(sigma, gamma, message):
    with pytest.raises(InputError, match=message):
        ff.nn.CopulaLoss(sigma, gamma)
