"""log Φ₂ against SciPy, and the loss against its reference, on the CPU: `python -m benchmarks.copula_speed`.

It uses one thread unless given a number. ATEN_CPU_CAPABILITY=avx2 or =default times the narrower loops.
"""

import sys

import numpy as np
import torch
from scipy.special import ndtr, owens_t

import fundusfast as ff
from fundusfast.diagnostics import benchmark, machine, samples
from fundusfast.diagnostics.timing import Variant, compare
from fundusfast.kernels.extension import cpu_lanes

CPU, POINTS = torch.device("cpu"), 1_000_000


def by_owens_t(h: np.ndarray, k: np.ndarray, rho: np.ndarray) -> np.ndarray:
    """Φ₂ itself, with no logarithm and no gradient."""
    s = np.sqrt(1 - rho * rho)
    wedges = owens_t(h, (k - rho * h) / (h * s)) + owens_t(k, (h - rho * k) / (k * s))
    return (ndtr(h) + ndtr(k) - (h * k < 0)) / 2 - wedges


def main() -> None:
    torch.set_num_threads(int(sys.argv[1]) if len(sys.argv) > 1 else 1)
    print(f"{machine.describe(CPU)['device']}, {cpu_lanes()} lanes")
    rng = np.random.default_rng(0)
    arrays = *rng.normal(0, 1.5, (2, POINTS)), rng.uniform(-0.95, 0.95, POINTS)
    points, ones = [torch.tensor(x, requires_grad=True) for x in arrays], torch.ones(POINTS, dtype=torch.float64)
    np.testing.assert_allclose(ff.ops.log_ndtr2(*points).detach().exp(), by_owens_t(*arrays), rtol=0, atol=1e-13)
    variants = {
        "value and gradient": Variant(lambda: torch.autograd.grad(ff.ops.log_ndtr2(*points), points, ones), "kernels"),
        "value": Variant(lambda: ff.ops.log_ndtr2(*map(torch.from_numpy, arrays)), "kernels"),
        "value by owens_t": Variant(lambda: by_owens_t(*arrays), "kernels"),
    }
    for name, result in compare(variants, CPU, seconds=2).items():
        print(f"log_ndtr2, {name}: {1e6 * result['ms'] / POINTS:.1f} ns a point")
    for shape in ((32, 2, 2), (32, 6, 10), (4096, 2, 2)):
        sample = samples.copula(*shape, missing=False)
        sample.inputs["reduction"] = "mean"
        times = ", ".join(f"{name} {result['ms']:.3g}" for name, result in benchmark.measure(sample, True, 1).items())
        print(f"copula_nll of (patients, continuous, binary) = {shape}, forward and backward: {times} ms", flush=True)


if __name__ == "__main__":
    main()
