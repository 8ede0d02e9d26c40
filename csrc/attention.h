// Attention in bfloat16 on x86-64 processors with AVX-512 BF16, as plain data.
#pragma once

#include <cstdint>

namespace fundusfast {

// A tensor (images, heads, tokens, d) whose last axis is dense. Strides count elements.
template <typename T>
struct Heads {
  T* data;
  int64_t image_stride, head_stride, token_stride;
};

// `d` is a multiple of 16. `sums` has one number for each query, the log-sum-exp of its scores.
// Without `grad`, the job writes `out` and `sums`. With it, the job reads them and writes the three gradients.
struct AttentionJob {
  int64_t images, heads, queries, keys, d;
  Heads<uint16_t> q, k, v, out, grad, d_q, d_k, d_v;
  Heads<float> sums;
};

// 4-byte words of scratch that each thread needs.
int64_t attention_scratch(int64_t keys, int64_t d);

void attend(const AttentionJob& job, int threads, uint32_t* scratch);

}  // namespace fundusfast
