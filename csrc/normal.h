// The normal distribution in one dimension, scaled so that no tail underflows.
#pragma once

#include "real.h"

namespace fundusfast {
namespace {

constexpr double kPi = 3.14159265358979323846;
constexpr double kSqrt2Pi = 2.50662827463100050242;
constexpr double kLogSqrt2Pi = 0.91893853320467274178;

// Phi(-x) exp(x^2 / 2) for x >= 0. The coefficients are mpmath.chebyfit's, over t in [-1, 1], for that function
// times x + 5; the fit is within 2e-17.
FF_SHARED Real scaled_tail(Real x) {
  const double coefficients[24] = {
      -1.4191921893580604e-10, -7.842796363635921e-10, 1.322102962781694e-09, 9.268659037027118e-09,
      -7.068045653980906e-09, -6.740161179772032e-08, 3.87533092243584e-08, 4.334561019475754e-07,
      -3.337060350835977e-07, -2.768861633372941e-06, 3.979457180792049e-06, 1.6680843519640492e-05,
      -4.976236467507681e-05, -5.9375585163440916e-05, 0.0005448989774454366, -0.0007978694284287862,
      -0.002993376760347635, 0.02079506680331947, -0.06911863870695671, 0.16502036617018967,
      -0.31353315667128584, 0.49530561596998063, -0.6653825028900568, 0.769193049750063};
  const Real inverse = 1 / (x + 5), t = (x - 5) * inverse;
  Real odd = {}, even = {};  // two chains, which a processor runs side by side
  for (int i = 0; i < 24; i += 2) {
    odd = odd * (t * t) + coefficients[i];
    even = even * (t * t) + coefficients[i + 1];
  }
  return (odd * t + even) * inverse;
}

// Phi(z) = scaled exp(-decay), and phi(z) = density exp(-decay), with decay = min(z, 0)^2 / 2.
struct Normal {
  Real scaled, density, decay;
  Real upper;  // 1 - Phi(z), for z > 0
};

FF_SHARED Normal normal(Real z) {
  const Real tail = scaled_tail(fabs(z)), bell = exp(-z * z / 2);
  return {z > 0 ? 1 - tail * bell : tail, (z > 0 ? bell : 1.0) * (1 / kSqrt2Pi), z > 0 ? 0.0 : z * z / 2, tail * bell};
}

struct Probit {
  Real value, slope;
};

// Phi^-1(sigmoid(logit)) and its derivative, by Newton's method on log Phi in the lower tail.
FF_SHARED Probit probit_of_logit(Real logit) {
  const Real odds = exp(-fabs(logit)), log_p = -fabs(logit) - log(1 + odds);
  Real z = -sqrt(-2 * log_p), tail = {};
  for (int i = 0; i < 7; ++i) {
    tail = scaled_tail(-z);
    z -= (log(tail) - z * z / 2 - log_p) * kSqrt2Pi * tail;
  }
  return {logit > 0 ? -z : z, kSqrt2Pi * tail / (1 + odds)};
}

}  // namespace
}  // namespace fundusfast
