// Compiled once for each instruction set with its FF_LANES. The loops are shaped for the compiler to vectorise.
//
// No template of the standard library is used: the linker could give one instruction set's copy to another.
#include "augment.h"

#include <cstring>

#ifndef FF_LANES
#define FF_LANES 1
#endif

namespace fundusfast {
namespace {

constexpr int kRun = 64;  // pixels of a row that are warped together

inline float clamp(float x, float low, float high) {
  x = x > low ? x : low;  // in this order, a NaN becomes `low`
  return x < high ? x : high;
}

inline float lerp(float a, float b, float share) { return a + share * (b - a); }

// The canvas as a word a pixel, in a black frame: one pixel wide before it, and two after.
struct Framed {
  int height, width, stride;
  uint32_t* pixels;

  Framed(int h, int w) : height(h), width(w), stride(w + 3), pixels(new uint32_t[int64_t{h + 3} * stride]()) {}
  Framed(const Framed&) = delete;
  ~Framed() { delete[] pixels; }

  void fill(const uint8_t* canvas) {
    for (int y = 0, count = width; y < height; ++y) {
      const uint8_t* __restrict in = canvas + int64_t{y} * count * 3;
      uint32_t* __restrict row = pixels + (y + 1) * stride + 1;
      for (int x = 0; x < count; ++x) row[x] = in[3 * x] | in[3 * x + 1] << 8 | in[3 * x + 2] << 16;
    }
  }
};

// Writes `count` pixels from (x, y) on, and adds their levels to `sums`.
void warp_run(const Framed& in, const float* m, int x, int y, int count, float* __restrict out,
              float* __restrict sums) {
  // A pixel's centre lies half a pixel in, and the frame adds one.
  const float u0 = m[0] * (x + 0.5f) + m[1] * (y + 0.5f) + m[2] + 0.5f, right = in.width + 1;
  const float v0 = m[3] * (x + 0.5f) + m[4] * (y + 0.5f) + m[5] + 0.5f, bottom = in.height + 1;
  int at[kRun];
  float across[kRun], down[kRun];
  for (int i = 0; i < count; ++i) {
    const float u = clamp(u0 + m[0] * i, 0, right), v = clamp(v0 + m[3] * i, 0, bottom);
    const int column = static_cast<int>(u), row = static_cast<int>(v);
    at[i] = row * in.stride + column, across[i] = u - column, down[i] = v - row;
  }
  int32_t above[2 * kRun], below[2 * kRun];
  for (int i = 0; i < count; ++i) {
    std::memcpy(above + 2 * i, in.pixels + at[i], 8);
    std::memcpy(below + 2 * i, in.pixels + at[i] + in.stride, 8);
  }
  for (int i = 0; i < count; ++i) {
    const auto blend = [&](const int32_t* pairs, int shift) {
      return lerp(pairs[2 * i] >> shift & 255, pairs[2 * i + 1] >> shift & 255, across[i]);
    };
    const auto level = [&](int shift) { return lerp(blend(above, shift), blend(below, shift), down[i]); };
    const float r = level(0), g = level(8), b = level(16);
    out[3 * i] = r, out[3 * i + 1] = g, out[3 * i + 2] = b;
    sums[i] += r + g + b;
  }
}

// Returns the sum of the levels that it wrote.
double warp(const Framed& in, const float* matrix, float* out) {
  double total = 0;
  for (int y = 0; y < in.height; ++y) {
    float sums[kRun] = {};
    for (int x = 0; x < in.width; x += kRun) {
      const int count = in.width - x < kRun ? in.width - x : kRun;
      warp_run(in, matrix, x, y, count, out + 3 * (int64_t{y} * in.width + x), sums);
    }
    for (float sum : sums) total += sum;
  }
  return total;
}

void recolour(float* __restrict image, int64_t pixels, const float* __restrict m, float mean,
              const float* __restrict scale) {
  for (int64_t i = 0; i < pixels; ++i) {
    const float r = image[3 * i], g = image[3 * i + 1], b = image[3 * i + 2];
    for (int c = 0; c < 3; ++c) {
      const float level = m[4 * c + 3] * mean + m[4 * c] * r + m[4 * c + 1] * g + m[4 * c + 2] * b;
      image[3 * i + c] = clamp(level, 0, 255) * scale[c] + scale[3 + c];
    }
  }
}

void mix(float* __restrict image, const float* __restrict other, int64_t levels, float share) {
  for (int64_t i = 0; i < levels; ++i) image[i] = lerp(image[i], other[i], share);
}

}  // namespace

template <int Lanes>
void augment(const AugmentJob& job, int64_t first, int64_t last) {
  const int64_t pixels = int64_t{job.height} * job.width, levels = 3 * pixels;
  Framed framed(job.height, job.width);
  for (int64_t n = first; n < last; ++n) {
    float* out = job.out + n * levels;
    framed.fill(job.canvases + n * levels);
    const double total = warp(framed, job.warp + 6 * n, out);
    recolour(out, pixels, job.colour + 12 * n, total / levels, job.scale);
    if (job.other) mix(out, job.other + n * levels, levels, job.share);
  }
}

template void augment<FF_LANES>(const AugmentJob&, int64_t, int64_t);

}  // namespace fundusfast
