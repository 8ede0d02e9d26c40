// The CUDA side as the bindings see it, with no CUDA header.
#pragma once

#include <cstdint>
#include <string>

namespace fundusfast {

// Queues task(0) ... task(task.count - 1) on `stream` and returns without waiting.
template <typename Task>
void launch(const Task& task, int device, uintptr_t stream);

// Why the kernels cannot run on `device` (an old driver, a card they were not built for), or "".
std::string cuda_problem(int device);

}  // namespace fundusfast
