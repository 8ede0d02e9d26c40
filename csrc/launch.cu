#include <cuda_runtime.h>

#include <stdexcept>

#include "launch.h"
#include "tasks.h"

namespace fundusfast {

// Batches are a few dozen patients of double-precision work, so small blocks spread them over more SMs.
constexpr int kThreads = 32;
constexpr int64_t kMaxBlocks = 1 << 20;

template <typename Task>
__global__ void __launch_bounds__(kThreads) run(const Task task) {
  const int64_t step = static_cast<int64_t>(gridDim.x) * kThreads;
  for (int64_t i = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x; i < task.count; i += step) task(i);
}

static void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// The caller holds torch's device guard, which restores the current device afterwards.
template <typename Task>
void launch(const Task& task, int device, uintptr_t stream) {
  if (task.count == 0) return;
  check(cudaSetDevice(device));
  const int64_t blocks = (task.count + kThreads - 1) / kThreads;
  run<<<static_cast<unsigned>(blocks < kMaxBlocks ? blocks : kMaxBlocks), kThreads, 0,
        reinterpret_cast<cudaStream_t>(stream)>>>(task);
  check(cudaGetLastError());
}

template void launch(const LogNdtr2Task<float>&, int, uintptr_t);
template void launch(const LogNdtr2Task<double>&, int, uintptr_t);
template void launch(const CopulaTask<float>&, int, uintptr_t);
template void launch(const CopulaTask<double>&, int, uintptr_t);

std::string cuda_problem(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, run<CopulaTask<float>>);
  cudaGetLastError();  // or the next launch would report this error as its own
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace fundusfast
