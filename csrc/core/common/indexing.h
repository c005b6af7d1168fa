// Integer helpers for kernels.
#pragma once

#include <algorithm>
#include <vector>

#include "core/common/scalar.h"

namespace yolo {

template <class Int>
YC_INLINE constexpr Int ceil_div(Int value, int64_t divisor) {
  return Int((value + divisor - 1) / divisor);
}

// Division of numbers in [0, 2^31) by a multiplication and a shift (Granlund and Montgomery, 1994).
struct Divisor {
  int value = 1;
  uint32_t multiplier = 1, shift = 0;

  Divisor() = default;

  explicit Divisor(int64_t divisor) : value(int(divisor)) {
    if (value == 0) return;  // the extent of an empty tensor, by which nothing is divided
    while ((int64_t{1} << shift) < value) ++shift;
    multiplier = uint32_t((((uint64_t{1} << shift) - value) << 32) / value + 1);
  }

  YC_INLINE int quotient(int n) const {
    return int((uint32_t(uint64_t{uint32_t(n)} * multiplier >> 32) + uint32_t(n)) >> shift);
  }

  YC_INLINE int remainder(int n) const { return n - quotient(n) * value; }
};

// A host array for kernels to read. A short one travels in the kernel's parameters, which costs no copy or launch.
template <class T, int kInline>
struct Table {
  T first[kInline] = {};
  const T* all = nullptr;

  Table() = default;

  template <class Backend>
  Table(const Backend& backend, const std::vector<T>& values) {
    std::copy_n(values.begin(), std::min<size_t>(values.size(), kInline), first);
    if (values.size() > kInline) all = static_cast<const T*>(backend.share(values.data(), values.size() * sizeof(T)));
  }

  YC_INLINE T operator[](int index) const {
    if (all) return all[index];
    return first[index];
  }
};

}  // namespace yolo
