// Tensors arrive as addresses and strides. fundusfast/kernels/extension.py is the only caller, and the ops have
// checked device and shape.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <future>
#include <stdexcept>
#include <vector>

#include "attention.h"
#include "augment.h"
#include "copula.h"

namespace py = pybind11;

namespace fundusfast {
namespace {

using Place = std::tuple<int, uintptr_t, int>;  // device (negative: the CPU), stream, lanes
using Crew = std::tuple<int64_t, uintptr_t, int64_t>;
using Views = std::vector<std::vector<int64_t>>;  // address, dtype, and a stride for each dimension

Array array(std::vector<int64_t> view) {
  view.resize(4);
  return {reinterpret_cast<void*>(view[0]), static_cast<Dtype>(view[1]), view[2], view[3]};
}

template <typename Share>
void on_threads(int64_t count, Share share) {
  std::vector<std::future<void>> others;
  for (int64_t worker = 1; worker < count; ++worker) others.push_back(std::async(std::launch::async, share, worker));
  share(0);
  for (auto& other : others) other.get();
}

template <typename Job>
void run_on_cpu(const Job& job, Workers workers, [[maybe_unused]] int lanes) {
  auto share = run_share<1, Job>;
#ifdef FUNDUSFAST_X86
  if (lanes > 1) share = lanes == 8 ? run_share<8, Job> : run_share<4, Job>;
#endif
  on_threads(workers.count, [&](int64_t worker) { share(job, workers, worker); });
  finish(job);
}

template <typename Job>
void execute(const Job& job, Place place, Crew crew) {
  [[maybe_unused]] const auto [device, stream, lanes] = place;
  const auto [count, scratch, scratch_size] = crew;
  const Workers workers{count, reinterpret_cast<double*>(scratch), scratch_size};
  if (device < 0) return run_on_cpu(job, workers, lanes);
#ifdef FUNDUSFAST_CUDA
  launch(job, workers, device, stream);
#else
  throw std::runtime_error(cuda_problem(device));
#endif
}

void run_ndtr(Place place, Crew crew, const Views& v, int64_t count) {
  execute(NdtrJob{count, array(v[0]), array(v[1]), array(v[2]), array(v[3]), array(v[4])}, place, crew);
}

void run_copula(Place place, Crew crew, const Views& v, int64_t count, int64_t continuous, int64_t binary,
                double weight) {
  execute(CopulaJob{count, continuous, binary, weight, array(v[0]), array(v[1]), array(v[2]), array(v[3]),
                    array(v[4]), array(v[5]), array(v[6]), array(v[7]), array(v[8])},
          place, crew);
}

// The addresses are those of out, canvases, warp, colour, scale and, for a mixup, other.
void run_augment(int64_t count, int height, int width, std::vector<uintptr_t> addresses, float mixed, int64_t threads,
                 [[maybe_unused]] int lanes) {
  addresses.resize(6);
  const auto at = [&](int i) { return reinterpret_cast<float*>(addresses[i]); };
  const auto canvases = reinterpret_cast<uint8_t*>(addresses[1]);
  const AugmentJob job{count, height, width, canvases, at(2), at(3), at(4), at(5), mixed, at(0)};
  auto share = augment<1>;
#ifdef FUNDUSFAST_X86
  if (lanes > 1) share = lanes == 8 ? augment<8> : augment<4>;
#endif
  on_threads(threads, [&](int64_t worker) { share(job, count * worker / threads, count * (worker + 1) / threads); });
}

#ifdef FUNDUSFAST_ATTENTION
using HeadViews = std::vector<std::array<int64_t, 4>>;  // address, and the strides of image, head and token

// The views are sums, q, k, v and out; for backward, also grad and the three gradients.
void run_attention(std::array<int64_t, 5> n, HeadViews v, int threads, uintptr_t scratch) {
  v.resize(9);
  const auto at = [&](int i) { return Heads<uint16_t>{reinterpret_cast<uint16_t*>(v[i][0]), v[i][1], v[i][2], v[i][3]}; };
  const Heads<float> sums{reinterpret_cast<float*>(v[0][0]), v[0][1], v[0][2], v[0][3]};
  attend({n[0], n[1], n[2], n[3], n[4], at(1), at(2), at(3), at(4), at(5), at(6), at(7), at(8), sums}, threads,
         reinterpret_cast<uint32_t*>(scratch));
}
#endif

}  // namespace

#ifndef FUNDUSFAST_CUDA
std::string cuda_problem(int) { return "it was built without CUDA; reinstall with nvcc on the PATH"; }
#endif

}  // namespace fundusfast

PYBIND11_MODULE(_C, module) {
  module.def("log_ndtr2", &fundusfast::run_ndtr, py::call_guard<py::gil_scoped_release>());
  module.def("copula_nll", &fundusfast::run_copula, py::call_guard<py::gil_scoped_release>());
  module.def("augment", &fundusfast::run_augment, py::call_guard<py::gil_scoped_release>());
  module.def("cuda_problem", &fundusfast::cuda_problem);
#ifdef FUNDUSFAST_ATTENTION
  module.def("attend", &fundusfast::run_attention, py::call_guard<py::gil_scoped_release>());
  module.def("attention_scratch", &fundusfast::attention_scratch);
#endif
}
