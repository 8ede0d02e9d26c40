// Real: one double on a GPU, or a vector of FF_LANES doubles on a CPU. The maths is written once over it,
// with `mask ? a : b` where scalar code would branch.
//
// Everything has internal linkage: the linker must never give one instruction set's copy to another.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define FF_SHARED __device__ inline
#else
#define FF_SHARED inline
#endif

#ifndef FF_LANES
#define FF_LANES 1
#endif

namespace fundusfast {
namespace {

constexpr int kLanes = FF_LANES;

#if FF_LANES == 1

using Real = double;
using Mask = bool;

FF_SHARED bool any(Mask mask) { return mask; }

#else

typedef double Real __attribute__((vector_size(8 * kLanes)));
typedef uint64_t Bits __attribute__((vector_size(8 * kLanes)));
using Mask = decltype(Real{} < Real{});

constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;  // n * kLn2High is exact

FF_SHARED bool any(Mask mask) {
  int64_t found = 0;
  for (int lane = 0; lane < kLanes; ++lane) found |= mask[lane];
  return found;
}

FF_SHARED Real fabs(Real x) { return (Real)((Bits)x << 1 >> 1); }

FF_SHARED Real sqrt(Real x) {
  Real root;
  for (int lane = 0; lane < kLanes; ++lane) root[lane] = ::sqrt(x[lane]);
  return root;
}

// For x < 709, as 2^n e^r by Taylor's series. What would be subnormal is 0.
FF_SHARED Real exp(Real x) {
  constexpr double kRound = 0x1.8p52;  // adding it leaves the nearest integer in the low bits
  const Real shifted = x * 1.44269504088896340736 + kRound, n = shifted - kRound;
  const Real r = x - n * kLn2High - n * kLn2Low;
  const Real r2 = r * r, r4 = r2 * r2;  // Estrin's scheme: short chains, which a processor runs side by side
  const Real low = (1.0 / 2 + r * (1.0 / 6)) + r2 * (1.0 / 24 + r * (1.0 / 120));
  const Real middle = (1.0 / 720 + r * (1.0 / 5040)) + r2 * (1.0 / 40320 + r * (1.0 / 362880));
  const Real high = (1.0 / 3628800 + r * (1.0 / 39916800)) + r2 * (1.0 / 479001600);
  const Real series = (1 + r) + r2 * (low + r4 * (middle + r4 * high));
  return x < -708 ? 0.0 : series * (Real)(((Bits)shifted + 1023) << 52);
}

// For positive normal x = 2^n m, as n log 2 + 2 atanh((m - 1) / (m + 1)) by Taylor's series.
FF_SHARED Real log(Real x) {
  const Bits biased = (Bits)(x * 1.41421356237309504880) >> 52;
  const Real n = (Real)(biased | (Bits)(Real{} + 0x1p52)) - (0x1p52 + 1023);
  const Real m = (Real)((Bits)x - ((biased - 1023) << 52)), t = (m - 1) / (m + 1);
  Real series = {};
#pragma GCC unroll 10
  for (int odd = 19; odd > 0; odd -= 2) series = series * (t * t) + 2.0 / odd;
  return n * kLn2High + (n * kLn2Low + t * series);
}

#endif

FF_SHARED Real all_lanes(double x) { return x - Real{}; }
FF_SHARED Real square(Real x) { return x * x; }
FF_SHARED Real nan_if_infinite(Real x) { return x + 0 * x; }

// A NaN in `x` stays.
template <typename Bound>
FF_SHARED Real at_least(Real x, Bound bound) { return x < bound ? bound : x; }
template <typename Bound>
FF_SHARED Real at_most(Real x, Bound bound) { return x > bound ? bound : x; }

}  // namespace
}  // namespace fundusfast
