// Matrix products and their operands' layouts for AVX-512 BF16. The instruction multiplies pairs of neighbours
// along the summed axis, so operands are matrices of pairs. Sums are float32.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace fundusfast {
namespace {

using Pair = uint32_t;
constexpr int kTileRows = 6;  // times 4 vectors: 24 of the 32 registers

inline int64_t round_up(int64_t size, int64_t step) { return (size + step - 1) / step * step; }

inline __m512i widen(__m256i halves) { return _mm512_cvtepu16_epi32(halves); }
inline __m256i narrow(__m512 x) { return (__m256i)_mm512_cvtneps_pbh(x); }
inline __m256i load(const uint16_t* at) { return _mm256_loadu_si256((const __m256i*)at); }
inline __m512 load_float(const uint16_t* at) { return (__m512)_mm512_slli_epi32(widen(load(at)), 16); }
inline void store(void* at, __m256i halves) { _mm256_storeu_si256((__m256i*)at, halves); }
inline void store_pairs(Pair* at, __m256i first, __m256i second) {
  _mm512_storeu_si512(at, widen(first) | _mm512_slli_epi32(widen(second), 16));
}

// Some rows of one head, `d` wide.
struct Rows {
  uint16_t* data;
  int64_t stride, count, d;

  // As they are (padded, d / 2), with zero rows up to `padded`.
  void copy(Pair* out, int64_t padded) const {
    for (int64_t row = 0; row < count; ++row) memcpy(out + row * d / 2, data + row * stride, 2 * d);
    memset(out + count * d / 2, 0, (padded - count) * 2 * d);
  }

  // For a sum over d: (d / 2, padded).
  void transpose(Pair* out, int64_t padded) const {
    for (int64_t pair = 0; pair < d / 2; ++pair, out += padded) {
      for (int64_t row = 0; row < count; ++row) memcpy(out + row, data + row * stride + 2 * pair, 4);
      memset(out + count, 0, (padded - count) * 4);
    }
  }

  // For a sum over rows: (padded / 2, d).
  void interleave(Pair* out, int64_t padded) const {
    const auto at = [&](int64_t row, int64_t i) { return row < count ? load(data + row * stride + i) : __m256i{}; };
    for (int64_t row = 0; row < padded; row += 2)
      for (int64_t i = 0; i < d; i += 16) store_pairs(out + row / 2 * d + i, at(row, i), at(row + 1, i));
  }

  // From float32 (count, d), each row times its factor, if there are any.
  void fill(const float* values, const float* factors = nullptr) const {
    for (int64_t row = 0; row < count; ++row)
      for (int64_t i = 0; i < d; i += 16)
        store(data + row * stride + i, narrow(_mm512_loadu_ps(values + row * d + i) * (factors ? factors[row] : 1)));
  }
};

// The left operand of a product, which is read a pair at a time and so may be transposed.
struct Left {
  const Pair* data;
  int64_t row_stride, pair_stride;
};

template <int Vectors>
inline void multiply_tile(Left a, const Pair* b, float* c, int64_t columns, int64_t pairs, bool add) {
  __m512 sums[kTileRows][Vectors];
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * Vectors; ++i)
    sums[i / Vectors][i % Vectors] = add ? _mm512_loadu_ps(c + i / Vectors * columns + i % Vectors * 16) : __m512{};
  for (int64_t pair = 0; pair < pairs; ++pair, b += columns, a.data += a.pair_stride) {
#pragma GCC unroll 24
    for (int i = 0; i < kTileRows * Vectors; ++i) {
      const __m512i left = _mm512_set1_epi32(a.data[i / Vectors * a.row_stride]);
      __m512& sum = sums[i / Vectors][i % Vectors];
      sum = _mm512_dpbf16_ps(sum, (__m512bh)left, (__m512bh)_mm512_loadu_si512(b + i % Vectors * 16));
    }
  }
#pragma GCC unroll 24
  for (int i = 0; i < kTileRows * Vectors; ++i)
    _mm512_storeu_ps(c + i / Vectors * columns + i % Vectors * 16, sums[i / Vectors][i % Vectors]);
}

// c (rows, columns) = a b, or += if `add`. 16 divides `columns`; `rows` is rounded up to whole tiles.
void multiply(Left a, const Pair* b, float* c, int64_t rows, int64_t columns, int64_t pairs, bool add = false) {
  for (int64_t column = 0; column < columns; column += 64) {
    const int64_t left = (columns - column) / 16;
    const auto tile = left == 1 ? multiply_tile<1> : left == 2 ? multiply_tile<2> : left == 3 ? multiply_tile<3>
                                                                                              : multiply_tile<4>;
    for (int64_t row = 0; row < rows; row += kTileRows)
      tile({a.data + row * a.row_stride, a.row_stride, a.pair_stride}, b + column, c + row * columns + column, columns,
           pairs, add);
  }
}

}  // namespace
}  // namespace fundusfast
