// Each bound function's first argument says where to run: a thread count for the CPU, or
// (device index, stream, allocate) for a GPU, where allocate(bytes) returns a tensor.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "bindings/tensor_casters.h"

namespace yolo {

namespace py = pybind11;

template <class Kernel>
auto run(py::handle where, const Kernel& kernel) {
  if (py::isinstance<py::int_>(where)) {
    const Cpu cpu = {where.cast<int>()};
    const py::gil_scoped_release unlocked;
    return kernel(cpu);
  }
#ifdef YC_WITH_CUDA
  const auto [device, stream, allocator] = where.cast<std::tuple<int, uintptr_t, py::object>>();
  std::vector<py::object> scratch;
  const Gpu gpu = {reinterpret_cast<void*>(stream), [&scratch, &allocate = allocator](size_t bytes) {
                     const py::gil_scoped_acquire locked;
                     return address_of(scratch.emplace_back(allocate(bytes)));
                   }};
  const py::gil_scoped_release unlocked;
  const DeviceScope scope(device);
  return kernel(gpu);
#else
  throw std::runtime_error(
      "this build of yolo_cuda is CPU-only, but was given a CUDA tensor. Rebuild it on Linux without "
      "YOLO_CUDA_CPU_ONLY: pip install --force-reinstall --no-deps .");
#endif
}

}  // namespace yolo
