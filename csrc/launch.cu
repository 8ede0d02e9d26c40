#include <cuda_runtime.h>

#include <stdexcept>

#include "copula.h"

namespace fundusfast {

constexpr int kThreads = 256;

// A thread owns every workers.count-th row. A lone block can wait for all its rows, so it also adds them up.
template <typename Job>
__global__ void __launch_bounds__(kThreads) run(const __grid_constant__ Job job, const Workers workers) {
  const int64_t worker = static_cast<int64_t>(blockIdx.x) * kThreads + threadIdx.x;
  if (worker < workers.count)
    for (int64_t row = worker; row < job.count; row += workers.count)
      compute(job, Rows{row, 1}, workers.scratch + worker * workers.scratch_size);
  __syncthreads();
  if (gridDim.x == 1 && worker == 0) finish(job);
}

static void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// The caller holds torch's device guard, which restores the current device afterwards.
template <typename Job>
void launch(const Job& job, Workers workers, int device, uintptr_t stream) {
  check(cudaSetDevice(device));
  const auto blocks = static_cast<unsigned>((workers.count + kThreads - 1) / kThreads);
  run<<<blocks, kThreads, 0, reinterpret_cast<cudaStream_t>(stream)>>>(job, workers);
  check(cudaGetLastError());
}

template void launch(const NdtrJob&, Workers, int, uintptr_t);
template void launch(const CopulaJob&, Workers, int, uintptr_t);

std::string cuda_problem(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, run<CopulaJob>);
  cudaGetLastError();  // or the next launch would report this error as its own
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace fundusfast
