"""log Φ₂ by mpmath, from a formula that neither backend uses; and points from the regimes that are hard."""

import mpmath
import numpy as np

REGIMES = ("bulk", "confident", "tail", "near singular", "ridge")


def draw(regime, count, seed=0):
    """(3, count) values of h, k and rho that float32 holds exactly."""
    rng = np.random.default_rng([seed, REGIMES.index(regime)])
    rho, near_one = rng.uniform(-0.95, 0.95, count), rng.choice([-1, 1], count) * (1 - 10 ** rng.uniform(-4, -1, count))
    h, k = rng.uniform(-8, 8, (2, count))
    points = {
        "bulk": (*rng.normal(0, 1.5, (2, count)), rho),
        "confident": (h * 9 / 8, k * 9 / 8, rho),
        "tail": (*rng.uniform(-40, 10, (2, count)), rho * 0.99 / 0.95),
        "near singular": (h, k, near_one),
        "ridge": (h, np.sign(near_one) * h + rng.normal(size=count) * 10 ** rng.uniform(-6, 0, count), near_one),
    }
    return np.array(points[regime], np.float32).astype(float)


@mpmath.workdps(30)
def oracle(h, k, rho):
    """The value and gradient, from ∫ φ(x) Φ((k − ρx) / s) dx up to h. Break points crowd where that changes."""
    h, k, rho = (mpmath.mpf(float(x)) for x in (h, k, rho))
    s = mpmath.sqrt(1 - rho**2)

    def density(x):
        return mpmath.npdf(x) * mpmath.ncdf((k - rho * x) / s)

    finest = int(mpmath.log(s**2 / (1 + abs(h) + abs(k)), 4))
    steps = [sign * mpmath.mpf(4) ** e for sign in (-1, 1) for e in range(finest, 3)]
    marks = [*sorted({c + step for c in (h, k / rho, rho * k, 0) for step in steps if c + step < h}), h]
    heights = [density(mark) for mark in marks]
    peak = max(heights)
    kept = [i for i, height in enumerate(heights) if height > 1e-25 * peak]
    marks = marks[max(kept[0] - 1, 0) : kept[-1] + 2]
    value = peak * mpmath.quad(lambda x: density(x) / peak, marks, method="gauss-legendre")
    d_k = mpmath.npdf(k) * mpmath.ncdf((h - rho * k) / s)
    d_rho = mpmath.npdf(h) * mpmath.npdf((k - rho * h) / s) / s
    return [float(x) for x in (mpmath.log(value), density(h) / value, d_k / value, d_rho / value)]
