// The work that Python can ask for, as plain data, and the functions that run it.
#pragma once

#include <cstdint>
#include <string>

namespace fundusfast {

// In the order of _DTYPES in fundusfast/kernels/extension.py. Outputs are float64 or float32.
enum class Dtype { kFloat64, kFloat32, kFloat16, kBfloat16, kInt64, kBool };

// A tensor of up to two dimensions, read where it lies, so that no cast or copy precedes a launch.
struct Array {
  void* data;
  Dtype dtype;
  int64_t row_stride, column_stride;
};

// For each of `count` points: the value and, unless `gradient` has no data, its three derivatives.
struct NdtrJob {
  int64_t count;
  Array h, k, rho, value, gradient;
};

// For each of `count` patients: the loss, and `weight` times its gradient by the means and then the logits.
// Unless `total` has no data, it receives `weight` times the sum of the losses.
struct CopulaJob {
  int64_t count, continuous, binary;
  double weight;
  Array mean, logit, y_continuous, y_binary, sigma, gamma, losses, gradient, total;
};

// Who runs a job. A worker is a thread, and owns `scratch_size` doubles of `scratch` for each of its lanes.
struct Workers {
  int64_t count;
  double* scratch;
  int64_t scratch_size;
};

// Runs one worker's rows on this thread, `Lanes` at a time.
template <int Lanes, typename Job>
void run_share(const Job& job, Workers workers, int64_t worker);

// Queues the job on `stream` and returns without waiting. A `total` needs at most 256 workers.
template <typename Job>
void launch(const Job& job, Workers workers, int device, uintptr_t stream);

// Why the kernels cannot run on `device` (an old driver, a card they were not built for), or "".
std::string cuda_problem(int device);

}  // namespace fundusfast
