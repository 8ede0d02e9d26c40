// A thread owns one head of one image, and takes its queries kQueries at a time, so scores stay in its cache.
// Without AMX, PyTorch's flash attention does not use the bfloat16 instructions well.
#include "attention.h"

#include <math.h>
#include <omp.h>

#include <initializer_list>

#include "bfloat16.h"

namespace fundusfast {
namespace {

constexpr int64_t kQueries = 8 * kTileRows;

// e^x to 3e-6, which is then rounded to bfloat16. NaN stays NaN. The floor keeps results from being subnormal.
inline __m512 exp(__m512 x) {
  x = _mm512_max_ps(_mm512_set1_ps(-60), x) * 1.44269504f;
  const __m512 whole = _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT), r = (x - whole) * 0.69314718f;
  return _mm512_scalef_ps(1 + r * (1 + r * (1.f / 2 + r * (1.f / 6 + r * (1.f / 24 + r * (1.f / 120))))), whole);
}

// One thread's buffers. Laying them out from address 0 measures them.
struct Scratch {
  Pair *next, *k_across, *v_across, *down, *query, *query_pairs, *grad, *grad_pairs, *weights, *weight_pairs, *d_pairs;
  float *scores, *d_weights, *block, *d_k, *d_v;

  Scratch(Pair* start, int64_t keys, int64_t d) : next(start) {
    const int64_t padded = round_up(keys, 16);
    for (Pair** buffer : {&k_across, &v_across, &down}) *buffer = take(padded * d / 2);
    for (Pair** buffer : {&query, &query_pairs, &grad, &grad_pairs}) *buffer = take(kQueries * d / 2);
    // A last tile of keys may read past the transposed pairs; its extra rows of d_k and d_v are never used.
    for (Pair** buffer : {&weights, &weight_pairs, &d_pairs}) *buffer = take(kQueries * padded / 2 + 16);
    for (float** buffer : {&scores, &d_weights}) *buffer = (float*)take(kQueries * padded);
    for (float** buffer : {&d_k, &d_v}) *buffer = (float*)take(round_up(keys, kTileRows) * d);
    block = (float*)take(kQueries * d);
  }

  Pair* take(int64_t words) {
    Pair* start = next;
    next = (Pair*)((uintptr_t)next + 4 * words);
    return start;
  }
};

struct Head {
  const AttentionJob& job;
  const Scratch& s;
  int64_t image, head;
  const int64_t d = job.d, keys = job.keys, padded = round_up(keys, 16);
  const float scale = 1 / sqrtf(d);

  template <typename T>
  T* at(const Heads<T>& tensor, int64_t token) const {
    return tensor.data + image * tensor.image_stride + head * tensor.head_stride + token * tensor.token_stride;
  }
  Rows all_keys(const Heads<uint16_t>& tensor) const { return {at(tensor, 0), tensor.token_stride, keys, d}; }
  Rows queries(const Heads<uint16_t>& tensor, int64_t first) const {
    const int64_t left = job.queries - first;
    return {at(tensor, first), tensor.token_stride, left < kQueries ? left : kQueries, d};
  }

  // Scores of the queries from `first`, with −∞ for the keys that pad a row. Returns the rows, in whole tiles.
  int64_t score(int64_t first) const {
    const Rows q = queries(job.q, first);
    const int64_t rows = round_up(q.count, kTileRows);
    q.copy(s.query, rows);
    multiply({s.query, d / 2, 1}, s.k_across, s.scores, rows, padded, d / 2);
    for (int64_t row = 0; row < rows; ++row)
      for (int64_t key = keys; key < padded; ++key) s.scores[row * padded + key] = -INFINITY;
    return rows;
  }

  void forward() const {
    all_keys(job.k).transpose(s.k_across, padded);
    all_keys(job.v).interleave(s.down, padded);
    for (int64_t first = 0; first < job.queries; first += kQueries) {
      const int64_t rows = score(first);
      const Rows out = queries(job.out, first);
      float inverses[kQueries];
      for (int64_t row = 0; row < rows; ++row) {
        const float* scores = s.scores + row * padded;
        __m512 peaks = _mm512_loadu_ps(scores), totals = {};
        for (int64_t key = 16; key < padded; key += 16) peaks = _mm512_max_ps(peaks, _mm512_loadu_ps(scores + key));
        const float peak = scale * _mm512_reduce_max_ps(peaks);
        for (int64_t key = 0; key < padded; key += 16) {
          const __m512 weights = exp(_mm512_loadu_ps(scores + key) * scale - peak);
          totals += weights;
          store(s.weights + (row * padded + key) / 2, narrow(weights));
        }
        const float total = _mm512_reduce_add_ps(totals);
        inverses[row] = 1 / total;
        if (row < out.count) *at(job.sums, first + row) = peak + logf(total);
      }
      multiply({s.weights, padded / 2, 1}, s.down, s.block, rows, d, padded / 2);
      out.fill(s.block, inverses);
    }
  }

  void backward() const {
    all_keys(job.k).transpose(s.k_across, padded);
    all_keys(job.v).transpose(s.v_across, padded);
    all_keys(job.k).interleave(s.down, padded);
    for (int64_t first = 0; first < job.queries; first += kQueries) {
      const int64_t rows = score(first);
      const Rows grad = queries(job.grad, first);
      grad.copy(s.grad, rows);
      multiply({s.grad, d / 2, 1}, s.v_across, s.d_weights, rows, padded, d / 2);
      for (int64_t row = 0; row < rows; row += 2) differentiate(first, row, grad.count);
      multiply({s.weights, padded / 2, 1}, s.down, s.block, rows, d, padded / 2);
      queries(job.d_q, first).fill(s.block);

      queries(job.q, first).interleave(s.query_pairs, rows);
      grad.interleave(s.grad_pairs, rows);
      multiply({s.d_pairs, 1, padded}, s.query_pairs, s.d_k, keys, d, rows / 2, first > 0);
      multiply({s.weight_pairs, 1, padded}, s.grad_pairs, s.d_v, keys, d, rows / 2, first > 0);
    }
    all_keys(job.d_k).fill(s.d_k);
    all_keys(job.d_v).fill(s.d_v);
  }

  // For two rows: the weights, paired; and the scores' gradient, paired and, in `s.weights`, as rows.
  void differentiate(int64_t first, int64_t row, int64_t count) const {
    float sums[2] = {}, means[2] = {};  // means: each row's weighted mean of d_weights, which is grad · out
    for (int i = 0; i < 2 && row + i < count; ++i) {
      const uint16_t *grad = at(job.grad, first + row + i), *out = at(job.out, first + row + i);
      __m512 products = {};
      for (int64_t j = 0; j < d; j += 16) products += load_float(grad + j) * load_float(out + j);
      means[i] = _mm512_reduce_add_ps(products);
      sums[i] = *at(job.sums, first + row + i);
    }
    for (int64_t key = 0; key < padded; key += 16) {
      __m256i weights[2], d_scores[2];
      for (int i = 0; i < 2; ++i) {
        const int64_t index = (row + i) * padded + key;
        const __m512 weight = exp(_mm512_loadu_ps(s.scores + index) * scale - sums[i]);
        weights[i] = narrow(weight);
        d_scores[i] = narrow(weight * scale * (_mm512_loadu_ps(s.d_weights + index) - means[i]));
        store(s.weights + index / 2, d_scores[i]);
      }
      store_pairs(s.weight_pairs + row / 2 * padded + key, weights[0], weights[1]);
      store_pairs(s.d_pairs + row / 2 * padded + key, d_scores[0], d_scores[1]);
    }
  }
};

}  // namespace

int64_t attention_scratch(int64_t keys, int64_t d) { return (uintptr_t)Scratch(nullptr, keys, d).next / 4; }

// OpenMP, because these are then PyTorch's own threads, which would otherwise spin beside ours.
void attend(const AttentionJob& job, int threads, uint32_t* scratch) {
#pragma omp parallel num_threads(threads)
  {
    const Scratch own(scratch + omp_get_thread_num() * attention_scratch(job.keys, job.d), job.keys, job.d);
#pragma omp for schedule(dynamic)
    for (int64_t task = 0; task < job.images * job.heads; ++task) {
      const Head head{job, own, task / job.heads, task % job.heads};
      job.grad.data ? head.backward() : head.forward();
    }
  }
}

}  // namespace fundusfast
