// log Phi2 and its gradient. docs/copula.md derives the formulas; fundusfast/reference/ndtr.py specifies the result.
#pragma once

#include "array.h"
#include "normal.h"

namespace fundusfast {
namespace {

constexpr double kFar = 1e100;  // stands in for infinity: its square is finite
constexpr double kDepth = 36;   // the integrand is cut where it has fallen to exp(-36) of its peak
constexpr double kReach = 8.5;  // where exp(-z^2 / 2) has; also the most that z falls across a panel
constexpr double kStretch = 6;  // the most that 1 / w grows across a panel, as a share of itself

// The integral of exp((min(z0, 0)^2 - z^2) / 2) / (w + 1 / w) over log w, where z = b w - a / w, from the point
// (w, z0) down until 1 / w has grown by the share `rest` of itself. Each panel starts where the last one ended,
// and works with differences from there, so the result keeps its accuracy however large z is.
FF_SHARED Real descend(Real a, Real b, Real w, Real z, Real rest) {
  constexpr int kNodes = 20;  // Gauss-Legendre, on [0, 1]
  const double nodes[kNodes] = {
      0.0034357004074525377, 0.018014036361043106, 0.04388278587433705, 0.0804415140888906, 0.1268340467699246,
      0.1819731596367425, 0.24456649902458646, 0.3131469556422902, 0.38610707442917747, 0.46173673943325133,
      0.5382632605667487, 0.6138929255708225, 0.6868530443577098, 0.7554335009754135, 0.8180268403632576,
      0.8731659532300754, 0.9195584859111094, 0.956117214125663, 0.9819859636389568, 0.9965642995925474};
  const double weights[kNodes] = {
      0.008807003569576059, 0.02030071490019347, 0.031336024167054534, 0.04163837078835238, 0.05096505990862022,
      0.059097265980759206, 0.06584431922458832, 0.07104805465919102, 0.07458649323630187, 0.07637669356536292,
      0.07637669356536292, 0.07458649323630187, 0.07104805465919102, 0.06584431922458832, 0.059097265980759206,
      0.05096505990862022, 0.04163837078835238, 0.031336024167054534, 0.02030071490019347, 0.008807003569576059};
  const Real least = at_least(-z, 0.0), reach = sqrt(least * least + 2 * kDepth);
  Real room = z < 0 ? 2 * kDepth / (reach + least) : z + reach;  // how far z may still fall
  Real exponent = z < 0 ? 0.0 : -z * z / 2, total = {};
  a /= w;
  b *= w;
  for (Mask going = rest > 0; any(going);) {
    // If 1 / w grows by the share m, z falls by m (a + b / (1 + m)).
    const Real drop = at_most(room, kReach), slack = a + b - drop;
    const Real to_drop = 2 * drop / at_least(slack + sqrt(slack * slack + 4 * a * drop), 1 / kFar / kFar);
    const Real m = going ? at_most(at_most(to_drop, rest), kStretch) : 0.0;
    // Across the panel 1 / w grows by the factor (1 + p x) / (1 - q x), which keeps both of z's poles far away.
    const Real root = sqrt(1 + m), span = m / root, p = m / (1 + root), q = p / root;
    Real sum = {};
    for (int i = 0; i < kNodes; ++i) {
      const Real up = 1 + p * nodes[i], down = 1 - q * nodes[i], bottom = square(w * down) + up * up;
      const Real inverse = 1 / (up * down * bottom);
      const Real fall = nodes[i] * span * (a * up + b * down) * (bottom * inverse);
      sum += weights[i] * (up * down * inverse) * exp(exponent + fall * (z - fall / 2));
    }
    total += going ? sum * span * w : 0.0;

    const Real shrink = 1 / (1 + m), fall = m * (a + b * shrink);
    going = going && m < rest && (m < to_drop || drop < room);
    exponent += fall * (z - fall / 2);
    z -= fall;
    room -= fall;
    rest = (rest - m) * shrink;
    a *= 1 + m;
    b *= shrink;
    w *= shrink;
  }
  return total;
}

// Phi2(low, high; -1) = P(-high < Z < low), scaled as Phi(low) is, for low + high > 0.
FF_SHARED Real antithetic(Real low, Real high, const Normal& of_low) {
  const Real half = (low + high) / 2, middle = (high - low) / 2;
  const Real beyond = scaled_tail(high) * exp(low < 0 ? -2 * half * middle : -high * high / 2);
  // On a narrow interval that difference cancels, and the density's Taylor series about the middle is short.
  const Real d = half * half, e = square(half * middle);
  const Real series = 1 + (e - d) / 6 + (e * (e - 6 * d) + 3 * d * d) / 120 +
                      (e * (e * (e - 15 * d) + 45 * d * d) - 15 * d * d * d) / 5040;
  const Real narrow = 2 * half * series * of_low.density * exp(half * (low - half / 2));
  return half * at_least(middle, 1.0) < 0.025 ? narrow : of_low.scaled - beyond;
}

struct LogNdtr2 {
  Real value, d_h, d_k, d_rho;
};

// log P(X <= h, Y <= k) for standard normals with correlation rho, and its gradient. Every term is held as a
// multiple of exp(-decay), the density's peak over the orthant, so the gradient never subtracts large exponents.
FF_SHARED LogNdtr2 log_ndtr2(Real h, Real k, Real rho) {
  const Mask valid = h == h && k == k && fabs(rho) <= 1;
  h = at_least(at_most(h, kFar), -kFar);
  k = at_least(at_most(k, kFar), -kFar);
  const Real low = h < k ? h : k, high = h < k ? k : h;
  const Real a = fabs(low + high) / 2, b = (high - low) / 2;
  const Mask outer = low + high > 0;
  const Real spread = at_least(sqrt((1 - rho) * (1 + rho)), 1e-50);
  const Real whole = rho < -0.5 ? all_lanes(-1) : rho > 0.5 ? all_lanes(1) : 0.0;  // so that near +-1 nothing is lost
  const Real high_given_low = (high - whole * low + (whole - rho) * low) / spread;
  const Real low_given_high = (low - whole * high + (whole - rho) * high) / spread;
  const Normal of_low = normal(low), of_high = normal(high);
  const Normal given_low = normal(high_given_low), given_high = normal(low_given_high);

  // Integrate phi2 over r from 0 to rho or, if subtracting that would cancel, from -1.
  const Real w_rho = (1 + rho) / spread, z_rho = outer ? -low_given_high : high_given_low;
  const Real z_zero = outer ? -low : high;
  const Mask from_zero = rho >= 0 || (z_rho > -2 && w_rho > 0.1), backwards = from_zero && rho < 0;
  Real w = backwards ? 1.0 : w_rho, z = backwards ? z_zero : z_rho;
  Real rest = (fabs(rho) + rho * rho / (1 + spread)) / spread;
  // Above z = kReach the integrand is nothing, so start there.
  const Real w_reach = (kReach + sqrt(kReach * kReach + 4 * a * b)) / (2 * b);
  rest = z > kReach ? (kReach - (backwards ? z_rho : z_zero)) / (b * at_most(w_rho, 1.0) + a / w_reach) : rest;
  w = z > kReach ? w_reach : w;
  z = at_most(z, kReach);
  rest = valid && fabs(rho) < 1 ? (from_zero ? rest : 1e16) : 0.0;
  const Real at_high = low < 0 ? -2 * a * b : -high * high / 2;  // of_low.decay - high^2 / 2, if outer
  const Real peak = at_most(z, 0.0), apex = at_most(high_given_low, 0.0);
  const Real scale = (outer ? at_high : 0.0) + (apex - peak) * (apex + peak) / 2;
  const Real integral = descend(a, b, w, z, rest) * exp(scale) * (backwards ? all_lanes(-1 / kPi) : 1 / kPi);

  const Real corner = at_most(high, 0.0);
  Real base = of_low.scaled * of_high.scaled * exp((apex - corner) * (apex + corner) / 2);
  if (any(!from_zero && outer)) base = from_zero ? base : antithetic(low, high, of_low);
  const Real scaled = rho == 1 ? of_low.scaled : integral + (from_zero || outer ? base : 0.0);
  // Near 1, what rounding took from `scaled` comes back from the upper tails.
  const Real outside = of_low.upper + of_high.upper * (rho == 1 ? 0.0 : from_zero ? of_low.scaled : 1.0) - integral;
  const Real inverse = 1 / scaled, lost = low > 1 ? (1 - scaled - outside) * inverse : 0.0;

  const Real d_rho = of_low.density * given_low.density * inverse;
  const Real d_low = of_low.density * given_low.scaled * inverse;
  const Real edge = exp(at_high) * (1 / kSqrt2Pi) * inverse;
  const Real d_high = given_high.scaled * (low_given_high > 0 ? edge : d_rho * kSqrt2Pi);
  const Mask empty = low == -kFar || (rho == -1 && !outer);
  const auto checked = [&](Real x, double if_empty) { return valid ? (empty ? if_empty : x) : all_lanes(NAN); };
  return {checked(log(scaled) + lost - of_low.decay - given_low.decay, -INFINITY), checked(h < k ? d_low : d_high, 0),
          checked(h < k ? d_high : d_low, 0), checked(d_rho / spread, 0)};
}

FF_SHARED void compute(const NdtrJob& job, Rows rows, Real*) {
  const LogNdtr2 result = log_ndtr2(rows.load(job.h), rows.load(job.k), rows.load(job.rho));
  rows.store(job.value, 0, result.value);
  if (!job.gradient.data) return;
  rows.store(job.gradient, 0, result.d_h);
  rows.store(job.gradient, 1, result.d_k);
  rows.store(job.gradient, 2, result.d_rho);
}

FF_SHARED void finish(const NdtrJob&) {}

}  // namespace
}  // namespace fundusfast
