// A batch's warp, colour matrix, normalisation and mixup on the CPU. fundusfast/reference/augment.py specifies it.
#pragma once

#include <cstdint>

namespace fundusfast {

// Every array is dense.
struct AugmentJob {
  int64_t count;
  int height, width;
  const uint8_t* canvases;  // (count, height, width, 3)
  const float* warp;        // (count, 2, 3)
  const float* colour;      // (count, 3, 4)
  const float* scale;       // (2, 3): a level becomes level * scale[0] + scale[1]
  const float* other;       // like out, or null; `share` of it is mixed in
  float share;
  float* out;  // like canvases
};

// Does the images from `first` up to `last`.
template <int Lanes>
void augment(const AugmentJob& job, int64_t first, int64_t last);

}  // namespace fundusfast
