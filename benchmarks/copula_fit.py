"""The simulations of `fit_copula` and `predict_joint` in docs/copula.md: `python -m benchmarks.copula_fit`."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtri

import fundusfast as ff

_STRONG = torch.tensor(
    [[1, 0.7, 0.6, 0.45], [0.7, 1, 0.45, 0.6], [0.6, 0.45, 1, 0.5], [0.45, 0.6, 0.5, 1]], dtype=torch.float64
)
GAMMAS = {"strong": _STRONG, "weak": torch.eye(4).double().lerp(_STRONG, 0.4), "none": torch.eye(4).double()}
ESTIMATORS = {"paper": {"method": "paper"}} | {f"penalty {p}": {"penalty": p} for p in (0, 1, 2, 4, 8)}


def simulate(gamma: Tensor, patients: int, prevalence: float, seed: int) -> list[Tensor]:
    """mean, logit, y_continuous and y_binary from the model itself, with σ = 1 and exact marginals."""
    generator = torch.Generator().manual_seed(seed)
    noise, signal = torch.randn(2, patients, 4, dtype=torch.float64, generator=generator)
    latent = noise @ torch.linalg.cholesky(gamma).T
    probit = (
        2**0.5 * ndtri(torch.tensor(prevalence)) + 0.8 * signal[:, 2:3] + 0.6 * signal[:, [3]] * torch.tensor([1, -1])
    )
    logit = torch.special.log_ndtr(probit) - torch.special.log_ndtr(-probit)
    return [signal[:, :2], logit, signal[:, :2] + latent[:, :2], (latent[:, 2:] + probit > 0).double()]


def excess_loss(gamma: Tensor, prevalence: float, options: dict[str, Any], draws: int = 50) -> float:
    """The held-out loss above that of the true parameters, averaged over fits to 200 patients."""
    held_out = simulate(gamma, 10_000, prevalence, seed=10**6)
    fits = [
        ff.fit_copula(*simulate(gamma, 200, prevalence, seed), standard_errors=False, **options)
        for seed in range(draws)
    ]
    losses = torch.stack([ff.nn.CopulaLoss(fit.sigma, fit.gamma)(*held_out) for fit in fits])
    return float(losses.mean() - ff.nn.CopulaLoss([1, 1], gamma)(*held_out))


def calibration(patients: int, prevalence: float, draws: int) -> list[str]:
    """The largest error in Γ; how often Γ ± 1.645 standard errors covers it; how often 90% intervals cover a label."""
    gamma, rows = GAMMAS["strong"], []
    for seed in range(draws):
        fit = ff.fit_copula(*simulate(gamma, patients, prevalence, seed))
        errors = (fit.gamma - gamma).abs()
        row = [errors.max(), (errors < 1.645 * fit.gamma_se).sum() / 12]
        mean, logit, y, positive = simulate(gamma, 500, prevalence, seed=10**6 + seed)
        left = torch.tensor([1, math.nan])
        for given in ((), (y * left,), (y * left, positive * left)):
            joint = ff.predict_joint(mean, logit, fit.sigma, fit.gamma, *given)
            row.append(((joint.lower <= y) & (y <= joint.upper))[:, 1].double().mean())
        rows.append(row)
    table = torch.tensor(rows)
    return [f"{table[:, 0].max():.3f}", *(f"{share:.1%}" for share in table[:, 1:].mean(0))]


def main() -> None:
    print("| Γ | prevalence |", " | ".join(ESTIMATORS), "|")
    for name, gamma in GAMMAS.items():
        for prevalence in (0.08, 0.3):
            cells = [f"{excess_loss(gamma, prevalence, options):.3g}" for options in ESTIMATORS.values()]
            print(f"| {name} | {prevalence:.0%} |", " | ".join(cells), "|", flush=True)
    print("\n| patients | prevalence | draws | worst error | Γ covered | nothing given | left value | and its class |")
    for patients, prevalence, draws in ((200, 0.08, 200), (200, 0.3, 200), (2000, 0.08, 100), (20_000, 0.3, 20)):
        print(f"| {patients} | {prevalence:.0%} | {draws} |", " | ".join(calibration(patients, prevalence, draws)), "|")


if __name__ == "__main__":
    main()
