"""Joint predictions against the loss's own density, and against simulation."""

import math

import pytest
import torch
import torch.nn.functional as F

import fundusfast as ff
from benchmarks.copula_fit import GAMMAS, simulate
from fundusfast.errors import InputError

GAMMA, SIGMA = GAMMAS["strong"], torch.tensor([0.5, 2.0], dtype=torch.float64)
GIVEN = [[], [0], [0, 1], [2], [0, 2], [2, 3], [0, 2, 3]]


def only(columns, y_continuous, y_binary):
    labels = torch.cat([y_continuous, y_binary], 1)
    kept = torch.isin(torch.arange(labels.shape[1]), torch.tensor(columns))
    return labels.where(kept, math.nan).split([y_continuous.shape[1], y_binary.shape[1]], 1)


def density(mean, logit, labels):
    mean, logit = (t.expand(len(labels), -1) for t in (mean, logit))
    return (-ff.ops.copula_nll(mean, logit, *labels.split(2, 1), SIGMA, GAMMA, "none")).exp()


@pytest.mark.parametrize("given", GIVEN, ids=str)
def test_every_prediction_is_a_ratio_of_the_losss_densities(given):
    mean, logit, *labels = simulate(GAMMA, 6, prevalence=0.3, seed=0)
    labels = only(given, *labels)
    found = ff.predict_joint(mean, logit, SIGMA, GAMMA, *labels, level=0.8)
    for n, known in enumerate(torch.cat(labels, 1)):
        evidence = density(mean[n], logit[n], known[None])
        outcomes = known.repeat(4, 1)
        outcomes[:, 2:] = torch.tensor([[0, 0], [0, 1], [1, 0], [1, 1]])
        p = density(mean[n], logit[n], outcomes) * ((outcomes == known) | known.isnan()).all(1) / evidence
        chances, p = torch.cat([found.probability[n], found.either[n], found.both[n]]).tolist(), p.tolist()
        assert chances == pytest.approx([p[2] + p[3], p[1] + p[3], 1 - p[0], p[3]], abs=1e-7)
        if 1 not in given:
            for low, high, mass in ((-20, found.lower[n, 1], 0.1), (found.upper[n, 1], 20, 0.1), (-20, 20, 1)):
                grid = known.repeat(20001, 1)
                grid[:, 1] = y = torch.linspace(low, high, 20001, dtype=torch.float64)
                pdf = density(mean[n], logit[n], grid) / evidence
                assert torch.trapezoid(pdf, y).item() == pytest.approx(mass, abs=1e-6)
            moments = torch.trapezoid(torch.stack([y, (y - found.mean[n, 1]) ** 2]) * pdf, y).tolist()
            assert moments == pytest.approx([found.mean[n, 1].item(), found.std[n, 1].item() ** 2], abs=1e-6)


@pytest.mark.parametrize("given", [[], [0], [0, 2]], ids=str)
def test_intervals_from_a_fit_cover_new_patients(given):
    fit = ff.fit_copula(*simulate(GAMMA, 2000, prevalence=0.3, seed=0))
    mean, logit, y_continuous, y_binary = simulate(GAMMA, 4000, prevalence=0.3, seed=1)
    found = ff.predict_joint(mean, logit, fit.sigma, fit.gamma, *only(given, y_continuous, y_binary))
    assert 0.88 <= ((found.lower <= y_continuous) & (y_continuous <= found.upper))[:, 1].double().mean() <= 0.92


def test_many_given_binary_labels_against_rejection_sampling():
    factor = F.normalize(torch.randn(7, 9, dtype=torch.float64) + 0.6)
    gamma, logit, y = factor @ factor.T, torch.randn(1, 6).double(), [[1, 1, 0, 1, math.nan, math.nan]]
    found = ff.predict_joint([[0.0]], logit, [1.0], gamma, y_binary=y, pairs=[(4, 5)])
    latent = torch.randn(2_000_000, 9, dtype=torch.float64) @ factor.T
    labels = latent[:, 1:] + torch.special.ndtri(logit.sigmoid()) > 0
    kept = (labels[:, :4] == torch.tensor(y)[:, :4]).all(1)
    assert kept.sum() > 40_000
    assert found.probability[0].tolist() == pytest.approx(labels[kept].double().mean(0).tolist(), abs=0.008)
    assert found.both.item() == pytest.approx(labels[kept, 4:].all(1).double().mean().item(), abs=0.008)
    ends = latent[kept, 0].quantile(torch.tensor([0.05, 0.95]).double())
    assert [found.lower.item(), found.upper.item()] == pytest.approx(ends.tolist(), abs=0.03)


def test_a_patient_does_not_depend_on_the_others_and_given_labels_come_back():
    mean, logit, y_continuous, y_binary = data = simulate(GAMMA, 40, prevalence=0.3, seed=0)
    for labels in data[2:]:
        labels[torch.rand(labels.shape) < 0.4] = math.nan
    together = vars(ff.predict_joint(mean, logit, SIGMA, GAMMA, y_continuous, y_binary))
    alone = [
        vars(ff.predict_joint(*row[:2], SIGMA, GAMMA, *row[2:]))
        for row in zip(*(t[:, None] for t in data), strict=True)
    ]
    torch.testing.assert_close(together, {name: torch.cat([one[name] for one in alone]) for name in together})
    for name, labels in {"mean": y_continuous, "lower": y_continuous, "probability": y_binary}.items():
        assert torch.equal(together[name][~labels.isnan()], labels[~labels.isnan()])


def test_an_absent_eye_leaves_the_other_as_it_is():
    found = ff.predict_joint([[24.0, math.nan]], [[-40.0, math.nan]], SIGMA, GAMMA)
    assert [found.lower[0, 0].item(), found.upper[0, 0].item()] == pytest.approx(
        [24 - 0.5 * 1.6448536, 24 + 0.5 * 1.6448536]
    )
    assert found.probability[0, 0].item() == pytest.approx(math.exp(-40), rel=1e-9, abs=0)
    assert all(t[0, -1].isnan() for t in vars(found).values())


@pytest.mark.parametrize(("patients", "continuous", "binary"), [(0, 2, 2), (3, 0, 2), (3, 2, 0), (3, 1, 3)])
def test_shapes(patients, continuous, binary):
    gamma = torch.eye(continuous + binary)
    found = ff.predict_joint(torch.zeros(patients, continuous), torch.zeros(patients, binary), [1] * continuous, gamma)
    assert [t.shape for t in vars(found).values()] == [
        (patients, n) for n in [continuous] * 4 + [binary] + [int(binary == 2)] * 2
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"level": 90}, "level must be between 0 and 1"),
        ({"pairs": [(0, 2)]}, "pairs must be two columns"),
        ({"sigma": [1.0]}, "sigma has 1 entries"),
        ({"gamma": torch.ones(4, 4)}, "positive definite"),
        ({"y_binary": [[2, 0]]}, r"y_binary\[0, 0\] must be 0, 1 or NaN"),
        ({"mean": [[0, math.nan]], "y_continuous": [[1, 1]]}, r"mean\[0, 1\] is not finite"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(InputError, match=message):
        ff.predict_joint(**{"mean": [[0, 0]], "logit": [[0, 0]], "sigma": SIGMA, "gamma": GAMMA} | change)


@pytest.mark.parametrize("rho", [-0.999, -0.3, 0, 0.6, 0.999])
def test_both_eyes_chances_are_those_of_log_ndtr2(rho):
    logit = torch.cartesian_prod(*[torch.tensor([-30, -9, -1, 0, 1e-9, 2, 12], dtype=torch.float64)] * 2)
    found = ff.predict_joint(logit[:, :0], logit, [], [[1, rho], [rho, 1]])
    h, k = (logit.sign() * -torch.special.ndtri((-logit.abs()).sigmoid())).T
    torch.testing.assert_close(found.both[:, 0], ff.ops.log_ndtr2(h, k, rho).exp(), atol=1e-13, rtol=0)
    torch.testing.assert_close(found.either[:, 0], -ff.ops.log_ndtr2(-h, -k, rho).expm1(), atol=1e-13, rtol=0)
