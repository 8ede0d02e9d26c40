"""The simulation behind `fit_copula`'s default penalty: `python -m benchmarks.copula_penalty`.

Prints the held-out loss above that of the true parameters, averaged over draws of 200 patients.
"""

import torch
from torch import Tensor
from torch.special import ndtri

import fundusfast as ff
from fundusfast.errors import InputError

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


def main(draws: int = 40) -> None:
    print("| Γ | prevalence |", " | ".join(ESTIMATORS), "|")
    for name, gamma in GAMMAS.items():
        for prevalence in (0.08, 0.3):
            held_out = simulate(gamma, 10_000, prevalence, seed=draws)
            floor = ff.nn.CopulaLoss([1, 1], gamma)(*held_out)
            cells = []
            for options in ESTIMATORS.values():
                try:
                    fits = [ff.fit_copula(*simulate(gamma, 200, prevalence, seed), **options) for seed in range(draws)]
                    losses = torch.stack([ff.nn.CopulaLoss(fit.sigma, fit.gamma)(*held_out) for fit in fits])
                    cells.append(f"{losses.mean() - floor:.3g}")
                except InputError:
                    cells.append("singular")
            print(f"| {name} | {prevalence:.0%} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
