// What the bindings hand to a back end. Python has checked the shapes and has allocated every output.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <vector>

#include "core/common/scalar.h"

namespace yolo {

constexpr int kMaxHeads = 5;

struct Cpu {
  int threads;

  const void* share(const void* host, size_t) const { return host; }
};

struct Gpu {
  void* stream;
  std::function<void*(size_t)> allocate;  // device memory that lives until the call's kernels have run

  // Copies to device memory by way of kernel parameters: no sync, and a CUDA graph records the values.
  const void* share(const void* host, size_t bytes) const;
};

struct Tensor {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int dims = 0;
  int64_t size[5] = {}, stride[5] = {};

  AnyArray array() const { return {data, dtype}; }
};

// The memory of a contiguous tensor whose type and size follow from the call. Null for None.
struct Buffer {
  void* data = nullptr;

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }
};

struct Spec {
  std::vector<std::vector<std::array<double, 2>>> anchors;
  std::vector<double> strides;
  int classes;
  std::vector<double> scale_xy;
  bool square;
};

using Tensors = std::vector<Tensor>;

// Makes a device current for one scope.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  int previous_ = -1;
};

// As 1000 * major + 10 * minor. The driver's is 0 where there is none.
int cuda_runtime_version();
int cuda_driver_version();

}  // namespace yolo
