// Tensors arrive as addresses. fundusfast/kernels/extension.py is the only caller, and the ops have
// checked dtype, device and shape.
#include <pybind11/pybind11.h>

#include <stdexcept>

#include "launch.h"
#include "tasks.h"

namespace py = pybind11;

namespace fundusfast {
namespace {

using Address = uintptr_t;

template <typename T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

// A negative device is the CPU.
template <typename Task>
void execute(const Task& task, int device, [[maybe_unused]] Address stream) {
  if (device < 0) {
    for (int64_t i = 0; i < task.count; ++i) task(i);
    return;
  }
#ifdef FUNDUSFAST_CUDA
  launch(task, device, stream);
#else
  throw std::runtime_error(cuda_problem(device));
#endif
}

template <typename T>
void bind(py::module_ module) {
  module.def(
      "log_ndtr2",
      [](int device, Address stream, int64_t count, Address h, Address k, Address rho, Address value,
         Address gradient) {
        execute(LogNdtr2Task<T>{count, at<T>(h), at<T>(k), at<T>(rho), at<T>(value), at<T>(gradient)}, device,
                stream);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def(
      "copula_nll",
      [](int device, Address stream, int64_t count, int64_t continuous, int64_t binary, Address mean,
         Address logit, Address y_continuous, Address y_binary, Address sigma, Address gamma, Address loss,
         Address gradient, Address workspace) {
        execute(CopulaTask<T>{count, continuous, binary, at<T>(mean), at<T>(logit), at<T>(y_continuous),
                              at<T>(y_binary), at<double>(sigma), at<double>(gamma), at<T>(loss),
                              at<T>(gradient), at<double>(workspace)},
                device, stream);
      },
      py::call_guard<py::gil_scoped_release>());
}

}  // namespace

#ifndef FUNDUSFAST_CUDA
std::string cuda_problem(int) { return "it was built without CUDA; reinstall with nvcc on the PATH"; }
#endif

}  // namespace fundusfast

PYBIND11_MODULE(_C, module) {
  fundusfast::bind<float>(module.def_submodule("float32"));
  fundusfast::bind<double>(module.def_submodule("float64"));
  module.def("cuda_problem", &fundusfast::cuda_problem);
}
