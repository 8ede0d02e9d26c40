// Moving Reals from and to an Array of any dtype.
#pragma once

#include "jobs.h"
#include "real.h"

namespace fundusfast {
namespace {

FF_SHARED float float_of_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

FF_SHARED double from_float16(uint16_t bits) {
  const int exponent = bits >> 10 & 31, fraction = bits & 1023;
  const float normal = float_of_bits((exponent == 31 ? 255 : exponent + 112) << 23 | fraction << 13);
  const double size = exponent == 0 ? fraction * 0x1p-24 : normal;
  return bits >> 15 ? -size : size;
}

FF_SHARED double element(const Array& array, int64_t row, int64_t column = 0) {
  const int64_t at = row * array.row_stride + column * array.column_stride;
  switch (array.dtype) {
    case Dtype::kFloat64: return static_cast<const double*>(array.data)[at];
    case Dtype::kFloat32: return static_cast<const float*>(array.data)[at];
    case Dtype::kFloat16: return from_float16(static_cast<const uint16_t*>(array.data)[at]);
    case Dtype::kBfloat16: return float_of_bits(uint32_t{static_cast<const uint16_t*>(array.data)[at]} << 16);
    case Dtype::kInt64: return static_cast<double>(static_cast<const int64_t*>(array.data)[at]);
    default: return static_cast<const uint8_t*>(array.data)[at];
  }
}

FF_SHARED void set_element(const Array& array, int64_t row, int64_t column, double value) {
  const int64_t at = row * array.row_stride + column * array.column_stride;
  if (array.dtype == Dtype::kFloat64) static_cast<double*>(array.data)[at] = value;
  else static_cast<float*>(array.data)[at] = static_cast<float>(value);
}

// Up to kLanes consecutive rows, one in each lane. Spare lanes repeat the last row and are not stored.
struct Rows {
  int64_t first, count;

  FF_SHARED Real load(const Array array, int64_t column = 0) const {
    double lanes[kLanes];
    for (int lane = 0; lane < kLanes; ++lane)
      lanes[lane] = element(array, first + (lane < count ? lane : count - 1), column);
    Real x;
    memcpy(&x, lanes, sizeof x);
    return x;
  }

  FF_SHARED void store(const Array array, int64_t column, Real x) const {
    double lanes[kLanes];
    memcpy(lanes, &x, sizeof x);
    for (int lane = 0; lane < count; ++lane) set_element(array, first + lane, column, lanes[lane]);
  }
};

}  // namespace
}  // namespace fundusfast
