// The normal distribution in log space, in one and two dimensions, for host and device.
// docs/copula.md derives the formulas; fundusfast/reference/ndtr.py is their specification.
#pragma once

#include <math.h>

#ifdef __CUDACC__
#define FF_SHARED __host__ __device__ inline
#else
#define FF_SHARED inline
#endif

namespace fundusfast {

constexpr double kPi = 3.14159265358979323846;
constexpr double kSqrtHalf = 0.70710678118654752440;
constexpr double kLogSqrt2Pi = 0.91893853320467274178;
constexpr double kDepth = 38;   // the integrand is cut where it has fallen to exp(-38) of its peak
constexpr double kFar = 1e100;  // stands in for infinity: its square is finite

FF_SHARED double square(double x) { return x * x; }
FF_SHARED double clamp(double x, double low, double high) { return fmin(fmax(x, low), high); }
FF_SHARED double log_phi(double z) { return -0.5 * z * z - kLogSqrt2Pi; }
FF_SHARED double ndtr(double z) { return 0.5 * erfc(-z * kSqrtHalf); }
FF_SHARED double log_sigmoid(double x) { return (x < 0 ? x : 0) - log1p(exp(-fabs(x))); }

// Phi(z) / phi(z) for z <= 0. Below -30, short of where erfc underflows, by the asymptotic series.
FF_SHARED double mills_ratio(double z) {
  if (z > -30) return ndtr(z) * exp(-log_phi(z));
  double series = 1;
  for (int odd = 15; odd > 0; odd -= 2) series = 1 - odd * series / (z * z);
  return -series / z;
}

FF_SHARED double log_ndtr(double z) {
  if (z > 0) return log1p(-ndtr(-z));
  return z > -30 ? log(ndtr(z)) : log_phi(z) + log(mills_ratio(z));
}

struct Probit {
  double value, slope;
};

// Phi^-1(sigmoid(logit)) and its derivative, by Newton's method on log Phi in the lower tail.
FF_SHARED Probit probit_of_logit(double logit) {
  const double log_p = log_sigmoid(-fabs(logit));
  double z = -sqrt(-2 * log_p);
  for (int i = 0; i < 7; ++i) z -= (log_ndtr(z) - log_p) * mills_ratio(z);
  return {logit > 0 ? -z : z, -expm1(log_p) * mills_ratio(z)};
}

// The integral of f over [0, 1] by the 16-point Gauss-Legendre rule on equal panels.
template <typename F>
FF_SHARED double integrate(int panels, F f) {
  const double offsets[8] = {
      0.04750625491881872, 0.14080177538962946, 0.22900838882861368, 0.3089381222013219,
      0.3777022041775015, 0.4328156011939159, 0.4722875115366163, 0.49470046749582497};
  const double weights[8] = {
      0.09472530522753425, 0.09130170752246179, 0.08457825969750127, 0.07479799440828837,
      0.06231448562776694, 0.04757925584124639, 0.031126761969323947, 0.013576229705877048};
  double total = 0;
  for (int panel = 0; panel < panels; ++panel) {
    const double middle = panel + 0.5;
    for (int i = 0; i < 8; ++i)
      total += weights[i] * (f((middle - offsets[i]) / panels) + f((middle + offsets[i]) / panels));
  }
  return total / panels;
}

// log Phi2(low, high; -1) = log P(-high < Z < low), for low <= high.
FF_SHARED double log_antithetic(double low, double high) {
  const double width = low + high;
  if (width <= 0) return -INFINITY;
  if (width * fmax(high, 1.0) < 1) {  // a difference of CDFs would cancel
    const auto density = [=](double t) { return exp(width * t * (low - width * t / 2)); };
    return log_phi(low) + log(width * integrate(1, density));
  }
  if (low > 0) return log1p(-ndtr(-low) - ndtr(-high));
  const double upper = log_ndtr(low);
  return upper + log1p(-exp(log_ndtr(-high) - upper));
}

// log of the integral of phi2(h, k; r) over r in [-1, rho], in the variable log w, w = sqrt((1 + r) / (1 - r)).
FF_SHARED double log_integral(double h, double k, double rho) {
  const double a = fabs(h + k) * kSqrtHalf / 2, b = fabs(h - k) * kSqrtHalf / 2;
  const double end = sqrt((1 + rho) / (1 - rho));
  const double least = fmax(a / end - b * end, 0.0);  // the smallest |a / w - b w| in range
  const double reach = sqrt(least * least + kDepth);
  const double root = (reach + sqrt(reach * reach + 4 * a * b)) / 2;
  const double top = fmin(end, root / b);
  const double bottom = fmax(a / root, fmin(top, 1.0) * exp(-kDepth));
  const double length = fmax(log(top / bottom), 1e-16);
  const int panels = static_cast<int>(clamp(ceil(length), 4, 32));
  const double total = integrate(panels, [=](double t) {
    const double w = top * exp(-length * t), inverse = 1 / w;
    return exp(-clamp(square(a * inverse - b * w) - least * least, 0, 2 * kDepth)) / (w + inverse);
  });
  return log(total * length / kPi) - least * least - fmax(h * h, k * k) / 2;
}

struct LogNdtr2 {
  double value, d_h, d_k, d_rho;
};

// log P(X <= h, Y <= k) for standard normals with correlation rho, and its gradient.
FF_SHARED LogNdtr2 log_ndtr2(double h, double k, double rho) {
  if (h != h || k != k || !(fabs(rho) <= 1)) return {NAN, NAN, NAN, NAN};
  h = clamp(h, -kFar, kFar);
  k = clamp(k, -kFar, kFar);
  const double low = fmin(h, k), high = fmax(h, k);
  double value = low == -kFar ? -INFINITY : log_ndtr(low);  // the limit as rho -> 1, and an upper bound
  if (low > -kFar && high < kFar && rho < 1) {
    const double base = log_antithetic(low, high);
    if (rho == -1) {
      value = base;
    } else {
      const double rest = log_integral(h, k, rho);
      value = fmin(value, fmax(base, rest) + log1p(exp(-fabs(base - rest))));
    }
  }
  if (value == -INFINITY) return {value, 0, 0, 0};
  const double spread = fmax(sqrt((1 - rho) * (1 + rho)), 1 / kFar);
  const double k_given_h = (k - rho * h) / spread, h_given_k = (h - rho * k) / spread;
  return {value, exp(log_phi(h) + log_ndtr(k_given_h) - value), exp(log_phi(k) + log_ndtr(h_given_k) - value),
          exp(log_phi(h) + log_phi(k_given_h) - log(spread) - value)};
}

}  // namespace fundusfast
